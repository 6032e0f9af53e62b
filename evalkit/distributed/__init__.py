"""Starting ranks, sharing batches out among them, and passing messages between them."""
