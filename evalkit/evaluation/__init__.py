"""`evaluate`: one timed pass over the batches, and its `Result`."""
