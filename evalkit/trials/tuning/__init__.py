"""`tune`: finds faster settings by trying them.

tuner ──► search ──► trials ──► evaluate, on the same `samples` each time
            │           └─► checks: the same outputs and scores as the baseline?
            └─► noise: clearly faster than the best so far?
"""
