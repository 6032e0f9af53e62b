"""Modules that get the same input twice: for one batch, or in one pass after another."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.torch_private import version_of
from evalkit.batches.padding import first_tensors, is_a_cache

_MOST_PASSES, _MOST_PROBES = 4, 64  # for each site, and for each call

Probe = list[torch.Tensor]


@dataclass(slots=True)
class _Input:
    site: object
    tensor: "weakref.ref[torch.Tensor]"
    version: int
    digest: set[Any] | None
    options: dict[Any, Any]


class LastInputs:
    """What each module was last given. It keeps neither modules nor tensors alive."""

    def __init__(self) -> None:
        self._last: dict[int, _Input] = {}

    def knows(self, module: Module) -> bool:
        return id(module) in self._last

    def is_repeat(self, module: Module, args: Any, kwargs: Any, site: object) -> bool:
        """Note a call from `site`, and say whether another site has just made the same one."""
        if not (tensors := _given(module, args, kwargs)):
            return False
        tensor, last, digest = tensors[0], self._last.get(id(module)), _digest(tensors)
        options = _options(args, kwargs)
        self._last[id(module)] = _Input(
            site, weakref.ref(tensor), version_of(tensor), digest, options
        )
        if last is None or last.site is site:
            return False
        if any(last.options.get(name, it) != it for name, it in options.items()):
            return False  # as when it chooses one of several heads
        if digest is not None and last.digest is not None:
            return digest <= last.digest or digest >= last.digest  # one may also have the labels
        return last.tensor() is tensor and last.version == version_of(tensor)


@dataclass(slots=True)
class Probed:
    """One call of a module."""

    module: int
    kind: str
    depth: int
    options: dict[Any, Any]
    given: Probe
    gave: Probe = field(default_factory=list)
    nanoseconds: int = 0

    def end(self, output: Any, nanoseconds: int) -> None:
        self.gave, self.nanoseconds = _probe(first_tensors(output)) or [], nanoseconds


class FirstCalls:
    """Some of what each site's first call of a pass took and gave, down through its modules.

    A module is frozen if it gives the same again. Its weights cannot tell: an adapter may be
    switched off for the call, or `.data` be written to.
    """

    def __init__(self) -> None:
        self._calls: defaultdict[object, dict[Hashable, list[Probed]]] = defaultdict(dict)

    def begin(self, site: object, this_pass: Hashable) -> list[Probed] | None:
        """A list to fill, if this is such a call."""
        passes = self._calls[site]
        if this_pass in passes:
            return None
        if len(passes) == _MOST_PASSES:  # the first and the latest stay, as a layer may be unfrozen
            del passes[list(passes)[1]]
        return passes.setdefault(this_pass, [])

    @staticmethod
    def add(to: list[Probed], module: Module, args: Any, kwargs: Any, depth: int) -> Probed | None:
        if len(to) >= _MOST_PROBES or not (given := _probe(_given(module, args, kwargs))):
            return None
        to.append(Probed(id(module), type(module).__name__, depth, _options(args, kwargs), given))
        return to[-1]

    def frozen(self) -> dict[object, tuple[Probed, float]]:
        """By site: the largest frozen module, and the share of all. Empty if none learns."""
        earlier: defaultdict[int, list[tuple[Hashable, Probed]]] = defaultdict(list)
        calls = [
            (site, *it) for site, all_ in list(self._calls.items()) for it in list(all_.items())
        ]
        for _, this_pass, probed in calls:
            for it in probed[:]:
                earlier[it.module].append((this_pass, it))
        found, learns = {}, False
        for site, this_pass, probed in calls:
            same, inside = list[Probed](), 2**31
            for it in probed[:]:
                twins = [one for when, one in earlier[it.module] if when != this_pass]
                outcomes = list(_gave_the_same(it, twins))
                learns |= not all(outcomes)
                if it.depth <= inside:
                    is_frozen = bool(outcomes) and all(outcomes)
                    inside = it.depth if is_frozen else 2**31
                    same += [it] if is_frozen else []
            if same and probed[0].nanoseconds:
                share = sum(it.nanoseconds for it in same) / probed[0].nanoseconds
                found[site] = max(same, key=lambda it: it.nanoseconds), min(share, 1.0)
        return found if learns else {}


def _gave_the_same(call: Probed, others: list[Probed]) -> Iterator[bool]:
    for other in others if any(it.is_floating_point() for it in call.gave) else ():
        if call.options == other.options and _equal(call.given, other.given):
            yield _equal(call.gave, other.gave)


def _equal(first: Probe, second: Probe) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a.cpu().equal(b.cpu()) for a, b in pairs)


def _given(module: Module, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Nothing for a module without weights, or a decoder, whose cache changes with each step."""
    remembers = any(map(is_a_cache, (*args, *kwargs.values())))
    is_left_out = remembers or next(module.parameters(), None) is None
    return [] if is_left_out else first_tensors((args, kwargs))


def _options(args: Any, kwargs: Any) -> dict[Any, Any]:
    """The plain arguments, but for those that only say what else to return."""
    named = (*enumerate(args), *kwargs.items())
    plain = {name: it for name, it in named if type(it) in (bool, int, float, str)}
    return {k: it for k, it in plain.items() if not str(k).startswith(("return_", "output_"))}


def _probe(tensors: list[torch.Tensor], most: int = 1024) -> Probe | None:
    """Copies of evenly spaced elements, on their own device."""
    if any(it.layout != torch.strided or it.is_nested or it.is_meta for it in tensors):
        return None
    try:
        plain = [it.detach().as_subclass(torch.Tensor) for it in tensors]
        places = (
            torch.arange(0, it.numel(), it.numel() // most | 1, device=it.device) for it in plain
        )
        return list(map(torch.take, plain, places))  # `reshape` could copy all of it
    except (RuntimeError, TypeError):  # quantised
        return None


def _digest(tensors: list[torch.Tensor]) -> set[Any] | None:
    """A fingerprint of CPU tensors. Reading any other kind would make the host wait."""
    if not all(it.is_cpu for it in tensors) or (probe := _probe(tensors, 4096)) is None:
        return None
    try:
        hashes = [zlib.crc32(it.view(torch.uint8).numpy().data) for it in probe]
    except (RuntimeError, TypeError):
        return None
    return {(it.shape, hashed) for it, hashed in zip(tensors, hashes, strict=True)}
