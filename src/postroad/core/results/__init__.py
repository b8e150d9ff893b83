"""Results and workflows as a pure state machine.

`record` has the state. `transitions`, `duplicates`, `workflows` and `upkeep` change it, with the
shared parts in `lifecycle`. `replay` compares a workflow's function with it. Nothing here does I/O
or reads a clock.
"""
