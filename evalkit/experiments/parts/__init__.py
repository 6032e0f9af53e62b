"""Scores of a random part of the data, their intervals, and a row for each sample.

drawing ──► batches, each of one block ──► loop ──► wrappers: each metric's state by block,
                                             │                and its rows by batch
                                             └────► tally: sizes and ids by batch
evidence ◄── both ──► jackknife ──► intervals, versus
"""
