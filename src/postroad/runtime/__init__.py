"""Threads and background loops: the I/O thread, the thread pool, and retrying with backoff."""
