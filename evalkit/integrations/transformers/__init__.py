"""evalkit in Hugging Face's `Trainer` and `Seq2SeqTrainer`, in one line."""

from evalkit.integrations.transformers.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
