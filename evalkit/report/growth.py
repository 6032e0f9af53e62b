"""Where pickles of an earlier release look for `Scaling`."""

from evalkit.report.scaling import Fit, Measurement, Scaling

__all__ = ["Fit", "Measurement", "Scaling"]
