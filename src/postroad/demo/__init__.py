"""`postroad demo`. `shop.py` is the example to copy. The other modules run it and check it."""
