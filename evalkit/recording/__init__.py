"""A profiling session and its instruments, which only watch.

Only `torch_instruments` imports torch at load time, so a profiled script can still set its
environment before it imports torch itself.
"""
