import programs
import pytest

from evalkit.changes.catalog.keep_memory import KeepMemory
from evalkit.trials.faster import ledger


@pytest.fixture(autouse=True)
def own_clock(monkeypatch):
    monkeypatch.setattr("evalkit.base.clock.now", programs.NOW.get)
    monkeypatch.setattr(KeepMemory, "why_not_here", lambda: "The clock is not the system's.")
    programs.RUNS.set(())


@pytest.fixture
def eager(monkeypatch):
    """Every trial is within the budget."""
    monkeypatch.setattr(ledger, "_RISKED", 100)
