"""A strategy.

Subclass `Serial` to score on the calling thread, `Dispatcher` to have workers, or else `Strategy`.
"""

from evalkit.pool.strategies.serial import Serial


class Logged(Serial):
    name = "logged"

    def submit(self, batch):
        print("batch", batch.number)
        super().submit(batch)
