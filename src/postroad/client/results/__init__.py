"""Results and workflows, as far as senders, workers and operators share them."""
