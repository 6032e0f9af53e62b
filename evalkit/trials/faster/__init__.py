"""`faster`: makes changes to a program while it runs, and checks them on its own calls.

run ──► router ──► scene: is this validation?
          ├──────► model ──► contest (tries and checks changes), reuse, rescue
          │          └─────► calls and snapshot (has it effects?), outputs (do they agree?)
          ├──────► loaders ──► keep_batches, early_copies, receiving
          └──────► memory

All of them write to the ledger, which also has the budget.
"""
