"""Whole runs: `evaluate` one, `compare` several, or see how one grows with `scaling`."""
