"""The worker's part in results and workflows: a gate, the call itself, and a finalizer."""
