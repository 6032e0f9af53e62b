"""`AsyncEvaluator`, and a backend for each strategy.

    update() --snapshot--> backlog --> driver thread --> Scorer    in that thread (thread.py)
                 (bounded in bytes)    one per worker \\-> Scorer    in a child (process.py)
    compute() <-- merge <-- a Partial from each Scorer, after every batch that came before

A batch is one task for all metrics that can merge, which any worker may take, and one task for
each worker that owns metrics that cannot. `serial` and `gpu` call a Scorer directly.
"""
