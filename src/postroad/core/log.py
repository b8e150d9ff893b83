"""The logger that all of Postroad writes to."""

import logging

log = logging.getLogger("postroad")
