"""The way in: from the broker to a handler, and back as an ack. Start reading at executor.py."""
