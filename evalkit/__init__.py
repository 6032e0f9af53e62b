"""See where PyTorch validation spends its time, and win it back without changing the score."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalkit import metrics
    from evalkit.base.errors import (
        BackgroundError,
        EvalkitError,
        EvalkitWarning,
        InputError,
        UnavailableError,
    )
    from evalkit.distributed.launcher import launch
    from evalkit.distributed.sharding import shard
    from evalkit.experiments.comparison import compare, compare_strategies
    from evalkit.experiments.evaluation import evaluate
    from evalkit.experiments.result import Result
    from evalkit.experiments.scaling import scaling
    from evalkit.experiments.settings import Settings
    from evalkit.experiments.tuning.tuner import tune
    from evalkit.experiments.validator.validator import BackgroundValidator
    from evalkit.feeding.data_workers import DataWorkers
    from evalkit.feeding.prefetcher import prefetch
    from evalkit.feeding.replaying import replay
    from evalkit.pool.evaluator import AsyncEvaluator
    from evalkit.recording.session import profiling
    from evalkit.report.profile import Profile
    from evalkit.timing.phases import timed
    from evalkit.workers.starting import shutdown

__version__ = "0.1.0"

__all__ = [
    "AsyncEvaluator",
    "BackgroundError",
    "BackgroundValidator",
    "DataWorkers",
    "EvalkitError",
    "EvalkitWarning",
    "InputError",
    "Profile",
    "Result",
    "Settings",
    "UnavailableError",
    "compare",
    "compare_strategies",
    "evaluate",
    "launch",
    "metrics",
    "prefetch",
    "profiling",
    "replay",
    "scaling",
    "shard",
    "shutdown",
    "timed",
    "tune",
]

# Names load on first use, so that the command line and workers import only what they need.
_HOMES = {
    "AsyncEvaluator": "pool.evaluator",
    "BackgroundError": "base.errors",
    "BackgroundValidator": "experiments.validator.validator",
    "DataWorkers": "feeding.data_workers",
    "EvalkitError": "base.errors",
    "EvalkitWarning": "base.errors",
    "InputError": "base.errors",
    "Profile": "report.profile",
    "Result": "experiments.result",
    "Settings": "experiments.settings",
    "UnavailableError": "base.errors",
    "compare": "experiments.comparison",
    "compare_strategies": "experiments.comparison",
    "evaluate": "experiments.evaluation",
    "launch": "distributed.launcher",
    "load_ipython_extension": "integrations.ipython",
    "prefetch": "feeding.prefetcher",
    "profiling": "recording.session",
    "replay": "feeding.replaying",
    "scaling": "experiments.scaling",
    "shard": "distributed.sharding",
    "shutdown": "workers.starting",
    "timed": "timing.phases",
    "tune": "experiments.tuning.tuner",
}
_PACKAGES = ("metrics", "integrations", "workloads", "workshop")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return _import_module(f"evalkit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"evalkit.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
