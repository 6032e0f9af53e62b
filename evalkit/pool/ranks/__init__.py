"""Scoring across ranks: what each rank does, and what rank 0 does besides.

An exchange is the messages that lead to one `compute()`. Rank 0's work and the bytes that are
posted grow in step with the number of ranks, and a peek costs as much traffic as a `compute()`.
"""
