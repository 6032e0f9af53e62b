"""Profiling unedited code: a script from the command line, or a notebook cell."""
