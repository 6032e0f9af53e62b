"""Runs that try something out: a race says which is faster, and a check whether they agree."""
