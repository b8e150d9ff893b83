"""Postroad's own random generator, for ids and jitter.

The global generator will not do, because a user who seeds it would get repeated ids. `os.urandom`
will not do either, because it releases the GIL at each call, which would slow every send.
"""

import os
from random import Random

rng = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=rng.seed)
