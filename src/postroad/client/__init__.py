"""The way out: composing messages, and waiting until the broker has them."""
