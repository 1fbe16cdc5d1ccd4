"""Seawall's logger."""

import logging

log = logging.getLogger("seawall")
