"""Pickling between processes, such that both sides run the code that the user has now.

To a child, the user's functions and classes travel by value, from cells and from their own
modules alike, so a child never imports a file that has changed since. Back to the owner they travel
as tokens: unpickling a class by value would overwrite the user's own with a stale copy.
"""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import uuid
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from evalkit.base import torch_private
from evalkit.base.errors import InputError
from evalkit.base.libraries import PRELOADABLE, within
from evalkit.base.system.interrupts import Lock
from evalkit.batches.packing import Uncopyable, dense, is_plain, reduce_subclass
from evalkit.workers import patched, tensor_file, unpickling
from evalkit.workers.apart import Apart
from evalkit.workers.stuck import Remade, Stuck
from evalkit.workers.tensor_file import TensorFile

_CACHED = type(functools.cache(len))
_by_token: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_token_of: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_received: "weakref.WeakSet[Any]" = weakref.WeakSet()
_WITH_THREADS = "stay in this process with threads"
_lock = Lock()  # cloudpickle's list of modules to send by value is global


class Pickled(NamedTuple):
    data: bytes
    libraries: frozenset[str]  # modules that opening it will import, and that may be preloaded
    tensors: TensorFile | None = None  # which the child must be started with


def for_new_child(value: object, what: str, *, instead: str = _WITH_THREADS) -> Pickled:
    """As `for_child`, for the start of any number of children, who share its large tensors."""
    return for_child(value, what, instead, shares=True)


def for_child(value: object, what: str, instead: str = _WITH_THREADS, **options: Any) -> Pickled:
    """Pickle `value` for a child process, or say which part of `what` cannot go."""
    with _lock:
        stuck = Stuck()
        try:
            try:
                return _with_user_modules(value, stuck, options)
            except Uncopyable:  # perhaps a class that only importing can make
                if stuck.has_a_model or stuck.written:
                    raise
            return _Pickler(to_child=True, **options).run(value)
        except Uncopyable as error:
            raise InputError(
                f"{what} cannot be sent to another process, because it holds {error}. Make that "
                f"object where it is used, or {instead}."
            ) from error.__cause__


def _with_user_modules(value: object, stuck: Stuck, options: dict[str, Any]) -> Pickled:
    """Try again for as long as a failure shows more that the child must get in another way."""
    pickler = _Pickler(to_child=True, user_modules=True, **options)
    while True:
        try:
            return pickler.run(value)
        except Uncopyable:
            known = len(stuck.remade)
            stuck.add_globals(pickler.user_modules, _can_go)
            if len(stuck.remade) == known and pickler.patches:
                stuck.add_patches(pickler.patches.last, functools.partial(_can_go, stuck=stuck))
            if len(stuck.remade) == known:
                raise
        pickler = _Remaking(stuck, **options)


def _can_go(value: object, stuck: Stuck | None = None) -> bool:
    options: dict[str, Any] = {"apart": Apart(torch.device("cpu")), "patches": False}
    try:
        (_Remaking(stuck, **options) if stuck else _Pickler(True, **options)).run(value)
    except Uncopyable:
        return False
    return True


def dumps(value: object, apart: Apart | None = None) -> bytes:
    """Pickle `value` for the owner of this process, or for another rank."""
    return _Pickler(to_child=False, apart=apart).run(value).data


def loads(data: bytes | bytearray, arrays: Iterable[Any] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data), buffers=arrays)
    value = unpickler.load()
    while patches := unpickler.load():
        patched.apply(*patches)
    for token, definition in unpickler.load():
        if token not in _by_token:
            _by_token[token], _token_of[definition] = definition, token
            _received.add(definition)
    return value


def reduce_received(value: object) -> Any:
    """Let multiprocessing, and so a DataLoader's workers, pickle code that came by value."""
    if isinstance(value, type | FunctionType) and value in _received:
        return _known_or_loads, (_token_of[value], for_child(value, repr(value)).data)
    return NotImplemented


def _known(token: str) -> Any:
    return _by_token[token]


def _known_or_loads(token: str, data: bytes) -> Any:
    return _by_token.get(token) or loads(data)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, remade: Any) -> Any:
        return remade


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self,
        to_child: bool,
        user_modules: bool = False,
        apart: Apart | None = None,
        shares: bool = False,
        patches: bool = True,
    ) -> None:
        self._apart, self._tensors = apart, TensorFile() if shares else None
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5, buffer_callback=apart and apart.stays_inside)
        if apart is not None:
            apart.arrays.clear()  # of an attempt that failed
        self._to_child, self._sends_user_modules = to_child, user_modules
        self.patches = patched.Patches() if to_child and patches else None
        self.user_modules: list[ModuleType] = []
        self._libraries: set[str] = set()
        self._definitions: list[tuple[str, Any]] = []
        self._registered = contextlib.ExitStack()
        self._last: object = None

    def run(self, value: object) -> Pickled:
        with self._registered:
            try:
                self.dump(value)
                while self.patches and (patches := self.patches.taken()):
                    self.dump(patches)  # which may lead to more
                self.dump(None)
                self.dump(self._definitions[:])  # the memo makes these the same objects
            except Exception as error:
                raise Uncopyable(self._last) from error
        return Pickled(self._file.getvalue(), frozenset(self._libraries), self._tensors)

    def reducer_override(self, value: Any) -> Any:
        self._last = value
        if isinstance(value, tuple):  # a named one, of which a group of batches has hundreds
            return NotImplemented
        if self._apart is not None and (reduced := self._apart.reduce(value)):
            return reduced
        if isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                return type(value), (value.requires_grad,)
            return reduce_subclass(value) or self._reduce_tensor(value)
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name
            if self.patches and self._sends_user_modules:
                self.patches.look_at_imports(value)
            file = value.co_filename
            cell = None if os.path.exists(file) else linecache.getlines(file)
            return unpickling.code_object, (marshal.dumps(value), cell)
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
            if type(value) is not ModuleType:  # such as torch.backends.cudnn
                return importlib.import_module, (value.__name__,)
        if not isinstance(value, type | FunctionType):
            return self._reduce_awkward(value)
        self._note_module(str(value.__module__))
        if not self._to_child:
            if value in _received:
                return _known, (_token_of[value],)
            # Ranks under torchrun run the same script.
            if value.__module__ == "__main__" and unpickling.named(value.__qualname__) is value:
                return unpickling.named, (value.__qualname__,)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and (eager := torch_private.compiled_from(value)):
            return unpickling.same, (eager,)
        if self.patches and reduced is NotImplemented:
            self.patches.look_at(value)
        if self._to_child and reduced is not NotImplemented and value.__module__ != "builtins":
            token = _token_of.setdefault(value, uuid.uuid4().hex)
            _by_token[token] = value
            self._definitions.append((token, value))
        return reduced

    def _reduce_awkward(self, value: Any) -> Any:
        """Everyday objects that refuse to be pickled, or that go by a name the child lacks."""
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, _CACHED):
            if not within(str(value.__module__), PRELOADABLE):
                parameters, function = value.cache_parameters(), value.__wrapped__
                return unpickling.cached, (parameters,), function, None, None, unpickling.wrap
        elif issubclass(type(value), DataLoader):
            if vars(value).get(torch_private.LOADER_ITERATOR) is not None:  # its workers stay here
                return object.__new__, (type(value),), vars(torch_private.loader_copy(value))
        elif isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return unpickling.scripted, (file.getvalue(),)
        elif isinstance(value, torch.jit.ScriptFunction):
            return unpickling.scripted, (value.save_to_buffer(),)  # type: ignore[call-arg]
        elif isinstance(value, torch.nn.Module) and (parts := torch_private.exported_parts(value)):
            return unpickling.module_with, (parts[0],), parts[1]
        elif isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return NotImplemented

    def _note_module(self, name: str) -> None:
        module = sys.modules.get(name)
        if within(name, PRELOADABLE):
            self._libraries.add(name)
        elif (
            self._sends_user_modules
            and module is not None
            and patched.is_users(module)
            and name not in cloudpickle.list_registry_pickle_by_value()
        ):
            self.user_modules.append(module)
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Only the elements in view, by way of the CPU. torch would send the whole storage."""
        if not is_plain(tensor):
            return (
                NotImplemented if tensor.is_cpu or tensor.is_meta else tensor.cpu().__reduce_ex__(5)
            )
        layout = {4: "channels_last", 5: "channels_last_3d"}.get(tensor.ndim, "contiguous_format")
        if not tensor.is_contiguous() and tensor.is_contiguous(
            memory_format=getattr(torch, layout)
        ):
            return unpickling.channels_last, (tensor.contiguous(), layout)
        flat = dense(tensor.detach().cpu()).as_strided((tensor.numel(),), (1,))
        if self._tensors is not None and flat.nbytes >= tensor_file.LARGE:
            offset = self._tensors.add(flat.view(torch.uint8).numpy().data)
            if offset is not None:
                return tensor_file.tensor_at, (offset, flat.nbytes, flat.dtype, tuple(tensor.shape))
        data = (
            pickle.PickleBuffer(flat.view(torch.uint8).numpy().data) if len(flat) else bytearray()
        )
        return unpickling.plain_tensor, (data, tensor.dtype, tuple(tensor.shape))


class _Remaking(_Pickler):
    """It is slower, as pickle asks it about every object."""

    def __init__(self, stuck: Stuck, **options: Any) -> None:
        self._remade = stuck.remade
        super().__init__(to_child=True, user_modules=True, **options)

    def persistent_id(self, value: Any) -> Remade | None:
        return self._remade.get(id(value))
