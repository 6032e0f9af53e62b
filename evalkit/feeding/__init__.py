"""Building batches in the background: `prefetch` is one `Producer`, and `DataWorkers` is several."""
