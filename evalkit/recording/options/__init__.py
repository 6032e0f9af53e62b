"""Reads, off a running stack, the arguments and attributes that control what it does.

`values` reads the variables, `conditions` the source, and `tracing` puts the two together. `named`
finds those that no test or loop leads to.
"""
