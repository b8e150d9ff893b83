"""What a process records about itself: history, heartbeats, traces and logs."""
