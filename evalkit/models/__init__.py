"""Borrowing a model: its modes, the ways to speed it up, and what they do to its outputs."""
