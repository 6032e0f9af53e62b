"""Options near a model call that are known by their names, or by the callback that they hold."""

import re
from collections.abc import Hashable, Iterable
from types import FrameType
from typing import Any

from msgspec.structs import replace

from evalkit.base.option_names import SETTINGS
from evalkit.recording.options import values
from evalkit.recording.options.tracing import attribute, function_name, shown
from evalkit.recording.stacks import Function
from evalkit.timing.labels import printable
from evalkit.timing.record import Option

_MOST = 60
_NAMES = re.compile("|".join(it for name, it in SETTINGS.items() if name != "search"), re.I)

_Found = tuple[values.Path, values.Value, Function | None]


class Named:
    def __init__(self) -> None:
        self._found: dict[Hashable, list[_Found]] = {}
        self._holders: dict[str, tuple[values.Path, tuple[type, ...]]] = {}  # by the class held
        self._seen: set[int] = set()

    def note(self, key: Hashable, frame: FrameType, function: Function) -> None:
        if key not in self._found:
            self._note(key, values.roots_of(frame), function)

    def note_model(self, key: Hashable, model: Any) -> None:
        self._note(key, {"self": model}, None)

    def _note(self, key: Hashable, roots: dict[str, Any], function: Function | None) -> None:
        found = self._found[key] = []
        for path, value, holders in values.near(roots, self._seen):
            if (plain := values.plain(value)) is values.OBJECT:
                if holders and not values.is_a_bag(holders[-1]):
                    self._holders.setdefault(type(value).__name__, (path, holders))
            elif plain is not None and _NAMES.search(path[-1]):
                found.append((path, values.Value(plain, holders), function))

    def options(self, keys: Iterable[Hashable]) -> list[Option]:
        """In that order."""
        found = (it for key in dict.fromkeys(keys) for it in self._found.get(key, ()))
        owned = ((_owner(*it), it[1].plain) for it in found)
        options = (
            Option(printable(it[0]), printable(it[1]), shown(value), "named")
            for it, value in owned
            if it
        )
        return list(dict.fromkeys(options))[:_MOST]

    def holder_of(self, option: Option) -> Option:
        """A callback that no line of the program adds may come from a constructor's argument."""
        held = self._holders.get(option.value) if option.how == "callback" else None
        if held and (found := attribute(*held)):
            return replace(option, owner=printable(found[0]), name=printable(found[1]))
        return option


def _owner(
    path: values.Path, value: values.Value, function: Function | None
) -> tuple[str, str] | None:
    if value.holders or function is None:
        return attribute(path, value.holders)
    code = function.code
    if path[0] in values.parameters_of(code):
        return None if code.co_name.startswith("_") else (function_name(code), path[0])
    is_global = path[0] not in (*code.co_varnames, *code.co_cellvars)
    return ("", path[0]) if is_global and not function.library else None
