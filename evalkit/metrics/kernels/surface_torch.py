"""Surface distances in torch operations of fixed shapes, so that the host never waits."""

import math

import torch

from evalkit.metrics.sums import widest_float

WORKSPACE = 1 << 25  # elements in the distance transform's one large temporary: 256 MB


def distances(
    predicted: torch.Tensor, truth: torch.Tensor, classes: int, spacing: tuple[float, ...]
) -> torch.Tensor:
    """(3, cases, classes - 1): NaN where the truth lacks the class, infinity for a miss."""
    scores = [
        _scores(torch.stack([guess == label, true == label]), spacing)
        for guess, true in zip(predicted.long(), truth.long(), strict=True)
        for label in range(1, classes)
    ]
    return torch.stack(scores, 1).view(3, len(truth), classes - 1)


def _scores(masks: torch.Tensor, spacing: tuple[float, ...]) -> torch.Tensor:
    surfaces = _surfaces(masks)
    to_other = squared_distance_transform(surfaces.flip(0), spacing).flatten(1).sqrt_()
    on_surface = surfaces.flatten(1)
    counts = on_surface.sum(1, keepdim=True)
    total = torch.where(on_surface, to_other, 0.0).sum()
    ordered = to_other.masked_fill_(~on_surface, math.inf).sort(1).values
    last = (counts - 1).clamp(min=0)
    position = last.to(ordered.dtype) * 0.95
    low, high = (ordered.gather(1, index.long()) for index in (position.floor(), position.ceil()))
    hd95 = torch.lerp(low, high, position.frac()).max()
    scores = torch.stack([ordered.gather(1, last).max(), hd95, total / counts.sum()])
    return scores.masked_fill(counts[0] == 0, math.inf).masked_fill(counts[1] == 0, math.nan)


def _surfaces(masks: torch.Tensor) -> torch.Tensor:
    interior = masks.clone()
    for axis, size in list(enumerate(masks.shape))[1:]:
        for start, edge in ((0, size - 1), (1, 0)):
            interior.narrow(axis, start, size - 1).logical_and_(
                masks.narrow(axis, 1 - start, size - 1)
            )
            interior.select(axis, edge).fill_(False)
    return masks & ~interior


def squared_distance_transform(features: torch.Tensor, spacing: tuple[float, ...]) -> torch.Tensor:
    """The exact squared distance from each voxel to the nearest feature, for a batch of volumes.

    Squared distances separate by axis. The last axis is two running extremes. Along each other
    axis, every voxel takes the least of its line's values plus the squared step to them.
    """
    dtype, device = widest_float(features.device), features.device
    positions = torch.arange(features.shape[-1], dtype=dtype, device=device)
    behind = torch.where(features, positions, -math.inf).cummax(-1).values
    ahead = torch.where(features, positions, math.inf).flip(-1).cummin(-1).values.flip(-1)
    squares = torch.minimum(positions - behind, ahead - positions).mul_(spacing[-1]).square_()
    for axis, size in enumerate(spacing[:-1], 1):
        lines = squares.movedim(axis, 0)
        length = len(lines)
        flat = lines.reshape(length, -1)
        positions = torch.arange(length, dtype=dtype, device=device)
        result = torch.empty_like(flat)
        rows = max(1, min(length, WORKSPACE // length))
        columns = max(1, WORKSPACE // (rows * length))
        for row in range(0, length, rows):
            steps = (positions[row : row + rows, None] - positions).mul_(size).square_()[..., None]
            for column in range(0, flat.shape[1], columns):
                part = slice(column, column + columns)
                result[row : row + rows, part] = (flat[:, part] + steps).amin(1)
        squares = result.view(lines.shape).movedim(0, axis)
    return squares
