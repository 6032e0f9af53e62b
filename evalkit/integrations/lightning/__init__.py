"""evalkit in Lightning, as callbacks."""

from evalkit.integrations.lightning.async_metrics import AsyncMetrics
from evalkit.integrations.lightning.background import BackgroundValidation
from evalkit.integrations.lightning.profiling import ProfileValidation

__all__ = ["AsyncMetrics", "BackgroundValidation", "ProfileValidation"]
