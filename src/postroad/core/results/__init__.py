"""Results and workflows as a pure state machine.

Start with `record`, which defines the stored state and the terms. `transitions`, `duplicates`,
`workflows` and `upkeep` change that state, and `lifecycle` has the helpers that they share.
`replay` answers a workflow's function from the state, and `status` shows the state to users.
Nothing here does I/O or reads a clock.
"""
