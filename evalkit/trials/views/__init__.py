"""What `compare`, `scaling` and `tune` return."""
