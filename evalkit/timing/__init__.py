"""Phases, the spans that they record, and the `Record` of a run.

Nothing here imports torch at load time, so a saved profile opens at once and a profiled script
can still set its environment before it imports torch itself.
"""
