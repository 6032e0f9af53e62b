"""A `Result` as versioned JSON, with its profile inside."""

from typing import Any, NoReturn

import msgspec

from evalkit.base.errors import InputError
from evalkit.base.scores import name_of
from evalkit.base.system.files import StrPath, write_atomically
from evalkit.base.text import shortened
from evalkit.changes.settings import Settings, changes_in
from evalkit.evaluation.parts.evidence import Blocks, Cases
from evalkit.evaluation.parts.score_trees import is_single, numbers_in
from evalkit.evaluation.saved_values import CannotSave, Scores, from_json, to_json
from evalkit.report import saving
from evalkit.report.profile import Profile, record_of
from evalkit.timing import storage

FORMAT = storage.Format("result", 1, "result.save()")


class _Fields(msgspec.Struct):
    """Named as on `Result`, but for a leading underscore."""

    metrics: dict[str, Any]
    samples: int | None
    batches: int
    exact: frozenset[str]  # the metrics that work in float64
    settings: dict[str, Any]  # those that were changed; a `sort_by` is only true
    complete: bool
    projected_seconds: float | None
    intervals: dict[str, Any] | None
    notes: tuple[str, ...]
    about: str  # which samples were scored, in words
    blocks: Blocks | None  # for `versus`
    cases: Cases | None
    directions: dict[str, int] | None = None  # by score: 1 if more is better, -1 if less is


class _Saved(msgspec.Struct):
    result: Any
    profile: msgspec.Raw  # a whole profile file


_PRIVATE = ("exact", "about", "blocks", "cases", "directions")
_NAMES = {name: f"_{name}" if name in _PRIVATE else name for name in _Fields.__struct_fields__}
_FIRST_DIRECTIONS = {
    "classification.Classification": 1,
    "dice.Dice": 1,
    "ranking.AUROC": 1,
    "ranking.AveragePrecision": 1,
    "retrieval.Retrieval": 1,
    "surface.SurfaceDistance": -1,
}
_LEAST_ROOM = 1 / 16  # of a file's limits, for the profile


def save(result: Any, path: StrPath) -> None:
    fields = {name: getattr(result, own) for name, own in _NAMES.items()}
    changes = {it.name: it.value for it in changes_in(result.settings)}
    fields["settings"] = changes | ({"sort_by": True} if "sort_by" in changes else {})
    fields["exact"], fields["directions"] = sorted(fields["exact"]), fields["directions"] or {}
    scores = {name: _encoded(it, name) for name, it in fields.pop("metrics").items()}
    rest = {name: _encoded(it, name) for name, it in fields.items()}
    escaped = {f"${name}" if name.startswith("$") else name: it for name, it in scores.items()}
    data = msgspec.json.encode({"metrics": escaped, **rest})
    if (room := 0.999 - storage.fullness(data)) < _LEAST_ROOM:
        largest, _ = max([*scores.items(), *rest.items()], key=lambda it: len(it[1]))
        raise _refusal((largest,), f"takes the file over {storage.limits()}")
    profile = saving.encoded(record_of(result.profile), room)
    write_atomically(path, FORMAT.encode(_Saved(msgspec.Raw(data), msgspec.Raw(profile.rstrip()))))


def _encoded(value: Any, name: str) -> msgspec.Raw:
    """It is also read back, so that no file is written that would not load."""
    try:
        data = msgspec.json.encode(to_json(_as_dict(value), (name,)))
        if storage.fullness(data) < 1:
            from_json(msgspec.json.decode(data))
    except CannotSave as error:
        raise _refusal(error.steps, str(error)) from None
    except storage.DAMAGED as error:
        raise _refusal((name,), f"would not load again ({error})") from None
    return msgspec.Raw(data)


def _as_dict(value: Any) -> Any:
    if not isinstance(value, Blocks | Cases):
        return value
    fields = msgspec.structs.asdict(value)
    if isinstance(value, Blocks):
        fields["others"] = list(map(_as_dict, value.others))
    return fields


def _refusal(steps: tuple[Any, ...], reason: str) -> InputError:
    where = shortened("/".join(map(str, steps)), 200)
    return InputError(
        f"Cannot save this result: '{where}' {reason}. Nothing was written. Have the metric return "
        "numbers, text, lists, dicts, arrays or DataFrames, or save that value yourself and take "
        "it out of result.metrics. For many cases, use result.cases.to_csv()."
    )


def load(path: StrPath) -> dict[str, Any]:
    """The arguments of `Result`."""
    return FORMAT.load(path, _decoded)


def _decoded(data: msgspec.Raw) -> dict[str, Any]:
    saved = msgspec.json.decode(data, type=_Saved)
    fields = msgspec.convert(from_json(saved.result), _Fields, strict=False)
    _check(fields)
    changes: Any = fields.settings | (
        {"sort_by": _not_saved} if fields.settings.get("sort_by") else {}
    )
    try:
        settings = Settings(**changes)
    except TypeError as error:
        raise ValueError(error) from None
    found = {own: getattr(fields, name) for name, own in _NAMES.items()}
    record = storage.decode(saved.profile)
    if fields.directions is None and record.scoring is not None:
        found["_directions"] = _directions_by_kind(fields.metrics, record.scoring.kinds)
    return found | {
        "metrics": Scores(fields.metrics),
        "settings": settings,
        "profile": Profile(record),
    }


def _directions_by_kind(scores: dict[str, Any], kinds: dict[str, str]) -> dict[str, int]:
    """The first files hold no directions, but their profile names each metric's class."""
    found = {}
    for path in filter(is_single, numbers_in(scores)):
        for depth in range(1, len(path) + 1):
            kind = kinds.get(".".join(path[:depth]), "").removeprefix("evalkit.metrics.")
            if kind in _FIRST_DIRECTIONS:
                found[name_of(path)] = _FIRST_DIRECTIONS[kind]
    return found


def _check(fields: _Fields) -> None:
    for blocks in (fields.blocks, *fields.blocks.others) if fields.blocks else ():
        lengths = {len(blocks.sizes), len(blocks.checksums), *map(len, blocks.left_out)}
        if (
            len(lengths) > 1
            or len(blocks.paths) != len(blocks.left_out)
            or min(blocks.sizes, default=0) < 1
        ):
            raise ValueError("its blocks do not match")
    if (cases := fields.cases) is not None:
        lengths = {len(cases.ids), len(cases.groups or cases.ids)}
        lengths |= {*map(len, cases.columns.values()), *map(len, cases.weights.values())}
        if len(lengths) > 1 or not set(cases.means.values()) <= cases.columns.keys():
            raise ValueError("the columns of its cases do not match")


def _not_saved(sample: Any) -> NoReturn:
    raise InputError("A saved result does not hold its sort_by function. Pass it again.")
