"""Scoring across ranks: what each rank does, and what rank 0 does besides."""
