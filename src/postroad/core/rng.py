"""Postroad's own random generator, for ids and jitter.

Users may seed the global generator, which would repeat ids. `os.urandom` releases the GIL at each
call, which would slow every send.
"""

import os
from random import Random

rng = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=rng.seed)
