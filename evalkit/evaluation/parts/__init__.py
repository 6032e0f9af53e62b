"""Scores of a random part of the data, their intervals, and a row for each sample.

Only a subset or a time limit changes the batches. All else watches a plain run from the side.

drawing ──► loop ──► tally: each sample's place, id and group
              └────► wrappers: each metric's rows ──► states: a copy of it for each block
evidence ◄── both ──► intervals, versus ──► jackknife

The samples are never regrouped for an interval, as that would change any score that depends on
which samples share a batch.
"""
