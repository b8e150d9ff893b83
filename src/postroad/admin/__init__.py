"""What an operator can do, on any backend. The command line and the dashboard are built on it.

Its coroutines run on the I/O thread. Nothing here is public.
"""
