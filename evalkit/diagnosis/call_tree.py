"""The stack samples of a phase as a tree, through libraries and submodules."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from evalkit.base.libraries import is_low_level, within
from evalkit.diagnosis.ledger import Ledger
from evalkit.timing.record import Frame, Sample

IN_WORKERS = "data (in workers)"
_SMALLEST = 0.002  # of its phase, for a node to be listed
_PLUMBING = (
    "torch.nn.modules.module",
    "contextlib",
    *("evalkit.evaluation", "evalkit.changes", "evalkit.trials", "evalkit.validator"),
    *("evalkit.experiments", "evalkit.integrations.scripts"),  # as older profiles have them
    "evalkit.pool",
    "evalkit.cli.scripts",
)


@dataclass
class Node:
    name: str
    frame: Frame | None = None
    seconds: float = 0.0
    lines: Counter[int] = field(default_factory=Counter)
    children: dict[object, "Node"] = field(default_factory=dict)

    @property
    def file(self) -> str:
        return self.frame.file if self.frame and self.frame.submodule is None else ""

    @property
    def line(self) -> int:
        """Its slowest."""
        return self.lines.most_common(1)[0][0] if self.file else 0

    def walk(self, depth: int = 0, least: float | None = None) -> Iterator[tuple[int, "Node"]]:
        """Depth first, with the slowest first."""
        least = self.seconds * _SMALLEST if least is None else least
        yield depth, self
        for child in sorted(self.children.values(), key=lambda it: -it.seconds):
            if child.seconds >= least:
                yield from child.walk(depth + 1, least)


def name_of(frame: Frame) -> str:
    return f"{frame.submodule} ({frame.function})" if frame.submodule else frame.function


def is_plumbing(frame: Frame) -> bool:
    """Such as a decorator's wrapper, or the way from calling a module to its `forward`."""
    if frame.submodule is not None or not frame.library:
        return False
    return "<locals>" in frame.function or within(frame.module, _PLUMBING)


def build(name: str, samples: Iterable[Sample], frames: Sequence[Frame]) -> Node:
    root = Node(name)
    for sample in samples:
        node, seconds = root, sample.seconds
        root.seconds += seconds
        for frame in (frames[index] for index in sample.stack):
            if not is_plumbing(frame):
                key = frame.file, frame.function, frame.submodule
                node = node.children.get(key) or node.children.setdefault(
                    key, Node(name_of(frame), frame)
                )
                node.seconds += seconds
                node.lines[frame.line] += seconds  # type: ignore[assignment]
    return root


def trees(ledger: Ledger) -> dict[str, Node]:
    record, found = ledger.record, {}
    for row in ledger.rows:
        samples = [it for it in record.samples if it.phase == row.phase]
        found[row.phase] = build(row.phase, samples, record.frames)
        found[row.phase].seconds = row.seconds
    if record.worker_samples:
        found[IN_WORKERS] = build(IN_WORKERS, record.worker_samples, record.worker_frames)
    return found


def hottest(samples: Iterable[Sample], frames: Sequence[Frame]) -> tuple[Frame, float] | None:
    """The deepest function worth naming that has over 40% of these samples, with its share."""
    seconds: Counter[tuple[str, str]] = Counter()
    depths: dict[tuple[str, str], tuple[int, Frame]] = {}
    total = 0.0
    for sample in samples:
        total += sample.seconds
        named = [(at, frames[index]) for at, index in enumerate(sample.stack)]
        here = {(it.file, name_of(it)): (at, it) for at, it in named if _worth_naming(it)}
        seconds.update(dict.fromkeys(here, sample.seconds))
        depths = here | depths
    large = [key for key, spent in seconds.items() if spent > 0.4 * total]
    # Classes are what users configure, so a transform is named before the helper that it calls.
    key = max(large, key=lambda it: (_is_a_step(depths[it][1]), depths[it][0]), default=None)
    return None if key is None else (depths[key][1], seconds[key] / total)


def deepest_line(samples: Iterable[Sample], frames: Sequence[Frame]) -> Frame | None:
    """The slowest line of the deepest function of a library that has over half of these samples."""
    node, found = build("", samples, frames), None
    least = node.seconds / 2
    while inside := [it for it in node.children.values() if it.seconds > least]:
        node = inside[0]
        if node.frame and node.frame.library and node.file and is_telling(node.frame):
            found = next(it for it in frames if (it.file, it.line) == (node.file, node.line))
    return found


def is_telling(frame: Frame) -> bool:
    """Whether it is the user's code, or a library that they configure."""
    return not (frame.library and is_low_level(frame.module))


def _is_a_step(frame: Frame) -> bool:
    return not frame.library or "." in frame.function


def _worth_naming(frame: Frame) -> bool:
    name = frame.function.rpartition(".")[2]
    public = not name.startswith(("_", "<")) or name in ("__call__", "__getitem__", "__init__")
    return public and not is_plumbing(frame) and is_telling(frame)
