"""Background work that a worker does beside handling messages."""
