"""What a fetched message must pass before its handler runs."""
