"""`tune`: finds faster settings by trying them.

tuner ──► search ──► race, on `runs` of a few batches from each trial's own plan (`samples`)
             └─────► checks: a sample can reject a change, and only the whole can accept it

Each change is tried on top of the best so far, since gains do not multiply. Under other batches,
the reference is each sample in a batch of its own, as that has no padding and no neighbours.
Looking for it inside its batch's output needs no knowledge of the layout.
"""
