"""`launch`: runs a function on several ranks, from a notebook cell or a script."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from evalkit.base.errors import BackgroundError, InputError, UnavailableError
from evalkit.base.libraries import within
from evalkit.base.system.file_descriptors import require_descriptors
from evalkit.base.system.interrupts import interruptible, uninterrupted
from evalkit.batches.transfer import checked_device, existing_devices
from evalkit.distributed import rank as rank_process
from evalkit.distributed.mailbox import PeerLeft
from evalkit.distributed.rank import LOOPBACK, Rank
from evalkit.timing.phases import Wait
from evalkit.workers import pickling
from evalkit.workers.failure import Failure
from evalkit.workers.processes import NOTHING, POLL, Child, ChildFailed, ChildOutput
from evalkit.workers.threads import threads_each

T = TypeVar("T")
Devices: TypeAlias = str | torch.device | Iterable[str | torch.device | int]

_BLAME_WITHIN = 3.0  # seconds to wait for the cause, once a rank has lost a peer
_STORE_DESCRIPTORS = 24


def launch(function: Callable[[Rank], T], *, devices: Devices = "all") -> list[T]:
    """Call `function(rank)` in a process for each device, and return the values in rank order.

    torch.distributed is set up on loopback: NCCL when each rank has its own GPU, else gloo.
    `devices` is "all" (every accelerator, or one CPU rank without any), or a list such as
    `["cuda:0", "cuda:1"]` or `["cpu"] * 8`. The first failure ends all ranks and is raised.

    `rank` has `index`, `world_size` and `device`. `LOCAL_RANK` is the index of the rank's GPU.
    Tensors travel by way of the CPU, and the ranks share large ones until they write to them.
    """
    if not callable(function):
        raise InputError(f"launch() needs a function that takes the rank, not {function!r}.")
    return run_ranks(function, "The function given to launch()", resolve_devices(devices))


def resolve_devices(devices: Any) -> list[torch.device]:
    if isinstance(devices, str) and devices == "all":
        devices = existing_devices()[1:] or ["cpu"]
    elif isinstance(devices, str | torch.device):
        devices = [devices]
    found = list(map(checked_device, devices)) if isinstance(devices, Iterable) else []
    if not found:
        raise InputError(
            f"devices must be 'all' or a list with a device for each rank, such as ['cpu'] * 2, "
            f"not {devices!r}. This machine has: {', '.join(existing_devices())}."
        )
    return found


def backend_for(devices: list[torch.device]) -> str:
    """NCCL refuses two ranks on one GPU."""
    own_gpus = all(d.type == "cuda" for d in devices) and len(set(devices)) == len(devices)
    return "cpu:gloo,cuda:nccl" if own_gpus and dist.is_nccl_available() else "gloo"


class _Messages(ChildOutput):
    def __init__(self, on_message: Callable[[Any], object]) -> None:
        super().__init__()
        self._on_message = on_message

    def add(self, kind: str, value: Any, label: str = "") -> None:
        if kind == "message":
            self._on_message(value)
        else:
            super().add(kind, value, label)


def run_ranks(
    function: Callable[[Rank], T],
    what: str,
    devices: list[torch.device],
    on_message: Callable[[Any], object] = lambda _: None,
) -> list[T]:
    if not dist.is_available():
        raise UnavailableError(
            "This build of torch has no torch.distributed. Install one that has."
        )
    output, children = _Messages(on_message), []
    with Wait.start:
        pickled = pickling.for_new_child(function, what, instead="use no other ranks")
    with uninterrupted(), contextlib.ExitStack() as owned:
        owned.callback(output.show)
        with Wait.start:
            # Short of descriptors, the store would try to connect again for minutes.
            require_descriptors(_STORE_DESCRIPTORS + 4 * len(devices), "the ranks")
            stores = [_store()]
            owned.callback(stores.clear)  # a traceback must not keep its port and thread alive
            for index, device in enumerate(devices):
                child = Child(
                    f"rank {index}",
                    rank_process.run,
                    pickled,
                    output,
                    threads=threads_each(len(devices)),
                    label=f"[rank {index}] ",
                    for_gpu=device.type != "cpu",
                )
                owned.callback(child.close)
                children.append(child)
        with interruptible():
            with Wait.start:
                for index, child in enumerate(children):
                    child.send_setup()
                    rank = Rank(index, len(devices), devices[index])
                    child.send(pickling.dumps((rank, backend_for(devices), stores[0].port)))
            with Wait.ranks:
                return _replies(children, output)


def _store() -> Any:
    """The ranks' meeting point. Left to itself it would listen on every interface."""
    with socket.create_server((LOOPBACK, 0), backlog=1024) as listener:
        port = listener.getsockname()[1]
        descriptor = listener.detach()  # the store closes it
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=descriptor,
        use_libuv=rank_process.has_libuv(),
    )


def _may_have_lost_a_peer(failure: Failure) -> bool:
    """If so, the peer's own fate is the one to report. DDP's collectives also run in backward."""
    error, collectives = (
        failure.original(),
        ("torch.distributed", "torch.nn.parallel", "torch.autograd"),
    )
    in_collective = isinstance(error, RuntimeError) and within(failure.raised_in, collectives)
    return in_collective or isinstance(error, PeerLeft)


def _replies(children: list[Child], output: ChildOutput) -> list[Any]:
    results: dict[int, Any] = {}
    running = dict(enumerate(children))
    lost_a_peer: BackgroundError | None = None
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        wait([child.channel.fileno() for child in running.values()], POLL)
        for index, child in list(running.items()):
            try:
                if (reply := child.poll(0)) is not NOTHING:
                    results[index] = reply
                    del running[index]
            except ChildFailed as failed:
                error = failed.failure.error(f"Rank {index} failed")
                if not _may_have_lost_a_peer(failed.failure):
                    raise error from error.__cause__
                lost_a_peer = lost_a_peer or error
                deadline = min(deadline, time.monotonic() + _BLAME_WITHIN)
                del running[index]
        output.show()
    if lost_a_peer is not None and results:
        early = ", ".join(f"rank {index}" for index in sorted(results))
        raise BackgroundError(
            f"Another rank was still waiting when {early} returned. Every rank must make the same "
            f"collective calls, and call compute().\n{lost_a_peer}"
        ) from lost_a_peer.__cause__
    if lost_a_peer is not None:
        raise lost_a_peer
    return [results[index] for index in range(len(children))]
