"""What `evaluate` returns."""

from dataclasses import dataclass
from typing import Any

from evalkit.base.scores import headline
from evalkit.base.text import counted, visible
from evalkit.timing.profile import Profile


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]
    samples: int | None
    batches: int
    profile: Profile

    def _heading(self) -> str:
        samples = "" if self.samples is None else f"{counted(self.samples, 'sample')} in "
        scores = headline(self.metrics, most=8) or ", ".join(self.metrics)
        return visible(f"{scores} ({samples}{counted(self.batches, 'batch', 'batches')})")

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.profile!r}"

    def __rich__(self) -> Any:
        from evalkit.report import text

        return text.profile(self.profile._record, heading=self._heading())

    def _repr_html_(self) -> str:
        from evalkit.report import html

        return html.fragment(self.profile._record, heading=self._heading())
