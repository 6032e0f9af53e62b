"""evalkit in ignite, in one line."""

from evalkit.integrations.ignite.attachment import Attachment, attach
from evalkit.integrations.ignite.background import attach_background

__all__ = ["Attachment", "attach", "attach_background"]
