"""`best_of`: the best of many candidates, from as little of the data as settles it.

checkpoint_files ──► fitting ──► candidates ──┐
stages: which samples each round adds ────────┼──► scoring ──► an Entrant for each
standings: who is scored next ◄───────────────────────────────────┴──► ranking
"""
