"""What a `Record` says: its sums, its hotspots, a forecast, findings and a verdict."""
