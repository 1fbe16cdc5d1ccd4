"""What several commands take."""

from __future__ import annotations

import argparse
import os
from typing import TypeAlias

from seawall import Cache, ConfigError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=os.environ.get("SEAWALL_URL"), help="the Redis URL (default: $SEAWALL_URL)")
    parser.add_argument(
        "--namespace", default=os.environ.get("SEAWALL_NAMESPACE"), help="the namespace (default: $SEAWALL_NAMESPACE)"
    )


def connect(options: argparse.Namespace, *, local_memory: int | str = 0, replica_lag: float | str = 0) -> Cache:
    """A cache for the options of `add_connection`. With no local tier it takes no lease, so no writer waits for it."""
    for option in ("url", "namespace"):
        if not getattr(options, option):
            raise ConfigError(f"Give --{option}, or set SEAWALL_{option.upper()}.")
    return Cache(options.url, namespace=options.namespace, local_memory=local_memory, replica_lag=replica_lag)
