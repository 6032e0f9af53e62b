"""`tune`: finds faster settings by trying them.

tuner ──► search ──► race, on `runs` of a few batches from each trial's own plan (`samples`)
             └─────► checks: a sample can reject a change, and only the whole can accept it
"""
