"""What `evaluate` returns."""

from dataclasses import dataclass, field
from typing import Any

from evalkit.base.scores import headline
from evalkit.base.text import counted, visible
from evalkit.report.profile import Profile, record_of


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]
    samples: int | None
    batches: int
    profile: Profile
    # The metrics that work in float64 throughout.
    _exact: frozenset[str] = field(default=frozenset(), compare=False)

    def _heading(self) -> str:
        samples = "" if self.samples is None else f"{counted(self.samples, 'sample')} in "
        scores = headline(self.metrics, most=8) or ", ".join(self.metrics)
        return visible(f"{scores} ({samples}{counted(self.batches, 'batch', 'batches')})")

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.profile!r}"

    def __rich__(self) -> Any:
        from evalkit.report import text

        return text.profile(record_of(self.profile), heading=self._heading())

    def _repr_html_(self) -> str:
        from evalkit.report import html

        return html.fragment(record_of(self.profile), heading=self._heading())
