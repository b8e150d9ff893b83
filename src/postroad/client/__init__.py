"""The way out: from `enqueue` or `publish` to the broker. Start reading at producer.py."""
