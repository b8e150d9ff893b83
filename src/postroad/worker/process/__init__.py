"""Worker processes: the supervisor, its workers, and their child processes."""
