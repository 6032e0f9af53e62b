"""`faster`: makes changes to a program while it runs, and checks them on its own calls.

run ──► scene: is this validation?
  ├───► model: tries, checks and uses the changes to one model's calls
  │       └──► snapshot (has it effects?), outputs (do they agree?), reuse
  ├───► loaders ──► keep_batches, pinning
  └───► memory                         All of them write to the ledger, which has the budget.
"""
