"""Loaders: their plans, copies that load another plan, and loading in the background."""
