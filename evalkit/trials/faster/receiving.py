"""Takes a loader's next batch from its workers on a thread, while the loop has the one before."""

import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.utils import data

from evalkit.base import torch_private

_PLAIN_SAMPLERS = (data.SequentialSampler, data.DistributedSampler)


class Receiver:
    """It lives on the iterator, so a batch that it holds is given even after `faster` has ended."""

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._thread = weakref.ref(iterator), ThreadPoolExecutor(1)
        self._receive = torch_private.take_over_batches(iterator, self._next)
        self._coming: Future[Any] | None = None
        self._last: Any = None

    @staticmethod
    def suits(loader: Any) -> bool:
        """Whether nothing would show that its workers are asked for a batch sooner."""
        plan = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        order = plan.sampler if type(plan) is data.BatchSampler else plan
        is_its_own_job = loader.pin_memory or loader.persistent_workers
        return type(order) in _PLAIN_SAMPLERS and bool(loader.num_workers) and not is_its_own_job

    @classmethod
    def look_ahead(cls, iterator: Any, batch: Any) -> None:
        """Shared memory is slow to free, so the thread also lets go of the last batch."""
        self = _all[iterator] = _all.get(iterator) or cls(iterator)
        if self._coming is None:
            last, self._last = self._last, batch
            self._coming = self._thread.submit(lambda _: self._receive(iterator), last)

    def _next(self) -> Any:
        if (coming := self._coming) is None:
            self._last = None
            return self._receive(self._iterator())
        coming.exception()  # after Ctrl-C, the batch is still to come
        self._coming = None
        return coming.result()


_all: "weakref.WeakKeyDictionary[Any, Receiver]" = weakref.WeakKeyDictionary()
