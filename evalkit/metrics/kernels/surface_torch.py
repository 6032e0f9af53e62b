"""Surface distances in torch operations, at a cost set by the objects' bounds.

The host waits for the device, to learn where the surfaces are. A class that a case lacks then costs
nothing. Squared distances separate by axis. Within the objects' box, the longest axis takes two
running extremes, the shortest takes the least over each line, and the third does that only for the
voxels that are asked about.
"""

import math

import torch

from evalkit.metrics.sums import widest_float

WORKSPACE = 1 << 24  # elements in a temporary: 128 MB
_NONE = 2**29  # steps that stand for a line without any surface


def distances(
    predicted: torch.Tensor, truth: torch.Tensor, classes: int, spacing: tuple[float, ...]
) -> torch.Tensor:
    """(3, cases, classes - 1): NaN where the truth lacks the class, infinity for a miss."""
    shape, dtype = (3, len(truth), classes - 1), widest_float(truth.device)
    scores = torch.full(shape, math.nan, dtype=dtype, device=truth.device)
    for case, pair in enumerate(zip(predicted, truth, strict=True)):
        (guessed, guesses), (true, labels) = map(_surface, pair)
        for label in (it for it in labels.unique().tolist() if 0 < it < classes):
            ours, theirs = guessed[guesses == label], true[labels == label]
            scores[:, case, label - 1] = _scores(ours, theirs, spacing) if len(ours) else math.inf
    return scores


def _surface(labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The voxels of any class that share a face with another, or the edge. With their labels."""
    is_edge = torch.zeros_like(labels, dtype=torch.bool)
    for axis, size in enumerate(labels.shape):
        differs = labels.narrow(axis, 0, size - 1) != labels.narrow(axis, 1, size - 1)
        for start, end in ((0, size - 1), (1, 0)):
            is_edge.narrow(axis, start, size - 1).logical_or_(differs)
            is_edge.select(axis, end).fill_(True)
    points = is_edge.logical_and_(labels != 0).nonzero()
    return points, labels[points.unbind(1)].long()


def _scores(ours: torch.Tensor, theirs: torch.Tensor, spacing: tuple[float, ...]) -> torch.Tensor:
    both = [nearest(*it, spacing).sort().values for it in ((ours, theirs), (theirs, ours))]

    def hd95(side: torch.Tensor) -> torch.Tensor:
        place = 0.95 * (len(side) - 1)
        return torch.lerp(side[math.floor(place)], side[math.ceil(place)], place % 1)

    largest, far = torch.maximum(*(it[-1] for it in both)), torch.maximum(*map(hd95, both))
    return torch.stack([largest, far, torch.cat(both).mean()])


def nearest(asked: torch.Tensor, surface: torch.Tensor, spacing: tuple[float, ...]) -> torch.Tensor:
    """The distance from each of the points `asked` to the nearest of `surface`, in any order."""
    points = torch.cat([asked, surface])
    points = torch.nn.functional.pad(points - points.amin(0), (0, 3 - len(spacing)))
    sizes = (points.amax(0) + 1).tolist()
    shortest, middle, longest = sorted(range(3), key=sizes.__getitem__)
    axes = [longest, shortest, middle]
    shape, steps = [sizes[it] for it in axes], [(*spacing, 1.0)[it] for it in axes]
    asked, surface = points[:, axes].split([len(asked), len(surface)])
    first = _steps_along_the_first_axis(surface, shape)

    asked = asked[asked[:, 0].argsort()]
    planes = max(1, WORKSPACE // (shape[1] ** 2 * shape[2]))
    counts = torch.bincount(asked[:, 0] // planes).tolist()
    dtype, found = widest_float(asked.device), []
    across, along = (_squared_steps(shape[it], steps[it], dtype, asked.device) for it in (1, 2))
    for number, own in enumerate(asked.split(counts)):
        if len(own):
            slab = first[number * planes : (number + 1) * planes]
            squares = _least_over_lines(slab.to(dtype).mul_(steps[0]).square_(), across)
            for part in own.split(max(1, WORKSPACE // shape[2])):
                lines = squares[part[:, 0] - number * planes, part[:, 1]]
                found.append(lines.add_(along[part[:, 2]]).amin(1))
    return torch.cat(found).sqrt_()


def _squared_steps(
    size: int, step: float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    places = torch.arange(size, dtype=dtype, device=device)
    return (places[:, None] - places).mul_(step).square_()


def _steps_along_the_first_axis(surface: torch.Tensor, shape: list[int]) -> torch.Tensor:
    steps = surface.new_zeros(shape, dtype=torch.int32)
    steps[surface.unbind(1)] = steps.new_ones(())
    places = torch.arange(shape[0], dtype=torch.int32, device=surface.device)[:, None]
    for part in steps.view(shape[0], -1).split(max(1, WORKSPACE // 2 // shape[0]), 1):
        behind = places.where(part > 0, -_NONE).cummax(0).values
        ahead = places.where(part > 0, _NONE).flip(0).cummin(0).values.flip(0)
        part.copy_(torch.minimum(places - behind, ahead - places))
    return steps


def _least_over_lines(squares: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
    """Along axis 1: each voxel takes the least of its line's values plus the squared step."""
    columns = max(1, WORKSPACE // (len(squares) * across.numel()))
    parts = [(it[:, None] + across[..., None]).amin(2) for it in squares.split(columns, 2)]
    return torch.cat(parts, 2)
