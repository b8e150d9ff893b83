"""Results and workflows as a pure state machine.

`record` has the state. `transitions` and `workflows` change it, and `replay` compares a workflow's
function with it. Nothing here does I/O or reads a clock.
"""
