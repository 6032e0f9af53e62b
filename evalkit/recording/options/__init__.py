"""Reads, off a running stack, the arguments and attributes that control what it does.

`values` reads the variables, `conditions` the source, and `tracing` puts the two together. `named`
finds those that no test or loop leads to.

It has no list of libraries. An argument is followed outwards while callers only pass it on. An
attribute counts if a constructor takes it, or if it is in a namespace or a dict. A value that
changes during the run does not count, and a text is never kept.
"""
