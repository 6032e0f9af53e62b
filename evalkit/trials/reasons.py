"""Why other batches gave other outputs or scores, and what to do about it."""

from typing import Any

from evalkit.base.text import shortened
from evalkit.batches.padding import named_tensors, padded_lengths

RANDOM = (
    "The outputs change from run to run, so no change can be shown to keep the scores. Turn off "
    "random transforms, sampling, dropout and running statistics for validation."
)
NOT_COMPARED = (
    "The outputs cannot be compared, so no change can be shown to keep them. Have the model or "
    "predict= give a tensor with a part for each sample, and not only a loss."
)
ONLY_THE_LOSS = (
    "Only the loss does: it depends on which samples share a batch. If it is a mean over tokens, "
    "weigh each batch's loss by its tokens."
)


def why_outputs_differ(inputs: Any, lengths_vary: bool) -> str:
    """`inputs` are those of a model call in which a sample's output was not its own."""
    tensors = named_tensors(inputs)
    names = {str(path[-1]).lower(): it for path, it in tensors if path}
    masks = [it for name, it in names.items() if "mask" in name and it.ndim == 2]
    found = padded_lengths(tensors)
    if not (lengths_vary or (found and bool((found.lengths < found.width).any()))):
        return (
            "The model's output for a sample depends on the others in its batch. Look for "
            "statistics over the batch, and for state that is kept between calls."
        )
    cause = "The model's output for a sample depends on how far it is padded."
    if not masks:
        return f"{cause} Give the model a padding mask, and use it in attention and pooling."
    mask = masks[0]
    is_on_the_left = bool((mask[:, 0] != mask[0, 0]).any() and (mask[:, -1] == mask[0, -1]).all())
    if is_on_the_left and not any("position" in name for name in names):
        return (
            f"{cause} Padding on the left moves its positions, so also pass "
            "position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0)."
        )
    return f"{cause} It does not use its padding mask everywhere. Look at pooling and convolutions."


def random_metric(score: str) -> str:
    return (
        f"The metric {shortened(score, 60)!r} gives other scores for the same outputs, so no "
        "change can be shown to keep them. Have its reset() clear its state and seed its draws."
    )


def why_scores_differ(score: str, reorders: bool) -> str:
    metric = f"The metric {shortened(score, 60)!r}, or the model on a few samples,"
    if reorders:
        return (
            f"{metric} depends on the order of the samples, or on which ones share a batch. "
            "Add up over the samples, leave out the padding, and divide at the end."
        )
    return (
        f"{metric} depends on where the batches end, as a mean of the batches' means does. "
        "Add up over the samples, leave out any padding, and divide at the end."
    )
