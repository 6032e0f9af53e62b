"""Starting ranks, dealing batches out to them, and passing messages between them."""
