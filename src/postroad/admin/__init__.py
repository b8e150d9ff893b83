"""What an operator does, on any backend. The coroutines run on the I/O thread."""
