"""`BackgroundValidator`: validates a copy of the model while training goes on.

calling thread                   driver thread                   validator process
submit(step) ── changed arrays ► shared memory ────────────────► a new copy of everything
             └─ all the rest ──► one job at a time ── socket ──► evaluate
finished() ◄── outcomes, in order ◄───────────────────────────── result or failure
"""
