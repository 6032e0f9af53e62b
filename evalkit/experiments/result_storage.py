"""A `Result` as versioned JSON, with its profile inside."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

import msgspec

from evalkit.base.errors import InputError
from evalkit.base.files import StrPath, write_atomically
from evalkit.base.text import visible_lines
from evalkit.experiments.parts.evidence import Blocks, Cases
from evalkit.experiments.parts.score_trees import plain
from evalkit.experiments.settings import Settings, changes_in
from evalkit.report import saving
from evalkit.report.profile import Profile, record_of
from evalkit.timing import storage

FORMAT = storage.Format("result", 1, "result.save()")


class _Fields(msgspec.Struct):
    """Named as on `Result`, but for a leading underscore."""

    metrics: dict[str, Any]
    samples: int | None
    batches: int
    exact: frozenset[str]
    settings: dict[str, Any]
    complete: bool
    projected_seconds: float | None
    intervals: dict[str, Any] | None
    notes: tuple[str, ...]
    about: str
    blocks: Blocks | None
    cases: Cases | None


class _Saved(msgspec.Struct):
    result: Any
    profile: msgspec.Raw


_PRIVATE = ("exact", "about", "blocks", "cases")
_NAMES = {name: "_" * (name in _PRIVATE) + name for name in _Fields.__struct_fields__}


def save(result: Any, path: StrPath) -> None:
    fields = {name: getattr(result, own) for name, own in _NAMES.items()}
    changes = changes_in(result.settings)
    fields["settings"] = changes | ({"sort_by": True} if "sort_by" in changes else {})
    scores = msgspec.json.encode(_to_json(fields))
    if (room := storage.MAX_BYTES - len(scores) - 1024) < storage.MAX_BYTES // 16:
        raise InputError(
            f"This result is over the limit of {storage.MAX_BYTES >> 20} MiB. Save its cases with "
            "result.cases.to_csv(), and its profile with result.profile.save()."
        )
    profile = saving.encoded(record_of(result.profile), room)
    write_atomically(
        path, FORMAT.encode(_Saved(msgspec.Raw(scores), msgspec.Raw(profile.rstrip())))
    )


def load(path: StrPath) -> dict[str, Any]:
    """The arguments of `Result`."""
    return FORMAT.load(path, _decoded)


def _decoded(data: msgspec.Raw) -> dict[str, Any]:
    saved = msgspec.json.decode(data, type=_Saved)
    fields = msgspec.convert(_from_json(saved.result), _Fields, strict=False)
    _check(fields)
    changes: Any = fields.settings | (
        {"sort_by": _not_saved} if fields.settings.get("sort_by") else {}
    )
    try:
        settings = Settings(**changes)
    except TypeError as error:
        raise ValueError(error) from None
    found = {own: getattr(fields, name) for name, own in _NAMES.items()}
    return found | {"settings": settings, "profile": Profile(storage.decode(saved.profile))}


def _check(fields: _Fields) -> None:
    if (blocks := fields.blocks) is not None:
        lengths = {len(blocks.sizes), len(blocks.checksums), *map(len, blocks.left_out)}
        if (
            len(lengths) > 1
            or len(blocks.paths) != len(blocks.left_out)
            or min(blocks.sizes, default=0) < 1
        ):
            raise ValueError("its blocks do not match")
    if (cases := fields.cases) is not None:
        lengths = {len(cases.ids), *map(len, cases.columns.values())}
        if len(lengths) > 1 or not set(cases.means.values()) <= cases.columns.keys():
            raise ValueError("the columns of its cases do not match")


def _not_saved(sample: Any) -> NoReturn:
    raise InputError("A saved result does not hold its sort_by function. Pass it again.")


def _to_json(value: Any) -> Any:
    """What JSON lacks is an object with one key that starts with "$". Other keys double theirs."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if (value := plain(value)) is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        number = int(value) if isinstance(value, Integral) else float(value)
        return number if math.isfinite(number) else {"$float": str(number)}
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            return {
                "$items": [
                    [_to_json(it) if isinstance(it, int) else str(it), _to_json(v)]
                    for it, v in value.items()
                ]
            }
        return {"$" * key.startswith("$") + key: _to_json(it) for key, it in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_to_json, value))
        return {"$tuple": items} if isinstance(value, tuple) else items
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:  # a file name that is not UTF-8
        return visible_lines(text)
    return text


def _from_json(value: Any) -> Any:
    match value:
        case {"$float": "nan" | "inf" | "-inf" as name}:
            return float(name)
        case {"$tuple": list(items)}:
            return tuple(map(_from_json, items))
        case {"$items": items}:
            pairs = msgspec.convert(items, list[tuple[bool | int | str, Any]])
            return {key: _from_json(it) for key, it in pairs}
        case dict():
            return {key.removeprefix("$"): _from_json(it) for key, it in value.items()}
        case list():
            return list(map(_from_json, value))
    return value
