from helpers import Ordered, eventually
from unit.base.test_interrupts import press

import evalkit


def test_on_batch_is_interrupted_at_once_as_a_pool_closes(seen, gate):
    def on_batch(*_):
        press()
        seen.append("on_batch")

    with evalkit.AsyncEvaluator({"m": Ordered(gate)}, on_batch=on_batch) as pool:
        pool.update(1)
        gate.open()
        assert eventually(pool._pool.backend.is_idle)
    assert seen == ["Ctrl-C", "on_batch"]
