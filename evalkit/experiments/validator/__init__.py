"""`BackgroundValidator`: validates a copy of the model while training goes on.

calling thread              driver thread                   validator process
submit(step) ── weights ──► shared memory ────────────────► its own model
             └─ job ──────► one job at a time ── socket ──► evaluate
finished() ◄── outcomes, in order ◄──────────────────────── result or failure
"""
