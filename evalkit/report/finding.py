"""Where pickles of an earlier release look for `Finding`."""

from evalkit.diagnosis.finding import Finding

__all__ = ["Finding"]
