"""Where pickles of an earlier release look for `Profile`."""

from evalkit.report.profile import Profile

__all__ = ["Profile"]
