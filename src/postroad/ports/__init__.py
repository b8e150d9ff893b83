"""The interfaces that a backend implements: a broker, and optionally a store."""
