"""Reading, copying and moving nested batches."""
