"""`profiling()` and the instruments that it runs.

Only `torch_instruments` imports torch at load time, so a profiled script can still set its
environment before it imports torch itself.
"""
