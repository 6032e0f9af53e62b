"""How `Mean` learns what a function averaged over, so that batches can be joined."""
