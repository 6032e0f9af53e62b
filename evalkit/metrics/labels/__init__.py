"""How outputs and targets are read as class labels and masks."""
