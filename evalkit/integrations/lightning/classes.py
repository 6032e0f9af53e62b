"""Lightning's classes, from whichever of its two packages the user has imported."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.model_helpers import is_overridden
else:  # a Trainer only takes callbacks from its own package
    from pytorch_lightning import Callback
    from pytorch_lightning.utilities import CombinedLoader
    from pytorch_lightning.utilities.model_helpers import is_overridden

__all__ = ["Callback", "CombinedLoader", "is_overridden"]
