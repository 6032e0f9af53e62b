"""`AsyncEvaluator`, and the strategies that run its metrics.

    update() --copy--> backlog --> driver thread --> Scorer    in that thread (strategy "thread")
               (bounded in bytes)  one per worker \\-> Scorer    in a child (strategy "process")
    compute() <-- merge <-- a PartialResult from each Scorer, after all earlier batches

Any worker may update the mergeable metrics with a batch. Each other metric has one worker, which
gets the batches in order. The strategies "serial" and "gpu" call a Scorer directly.

A pool is created first and started afterwards, so that Ctrl-C never finds a worker without an
owner. Each batch in the backlog is a job, and the dispatcher owns the drivers.
"""
