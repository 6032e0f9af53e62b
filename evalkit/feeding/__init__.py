"""Building batches in the background: `prefetch` is one `Producer`, `DataWorkers` is several."""
