"""`seawall invalidate`: invalidate names from a shell or a script."""

from __future__ import annotations

import argparse

from seawall.cli.options import Commands, add_connection, connect
from seawall.core.errors import ConfigError, SeawallError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "invalidate",
        help="invalidate names, or purge pages by URL",
        description="Invalidate names, and wait until no process serves them or anything built from them.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a key or a tag, such as product:42")
    parser.add_argument("--page", action="append", default=[], metavar="URL", help="also purge this URL or path")
    parser.add_argument("--replica-lag", default=0, metavar="DURATION", help="as the application's Cache has it")
    add_connection(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from seawall.web import page_name

    names = list(dict.fromkeys([*options.names, *map(page_name, options.page)]))
    if not names:
        raise ConfigError("Give a name to invalidate, such as product:42, or a --page.")
    if (options.url or "").startswith("memory:"):
        raise ConfigError("A memory:// cache lives inside its own process. Give the --url of a Redis server.")
    with connect(options, replica_lag=options.replica_lag) as cache:
        receipt = cache.invalidate(*names)
    if not receipt:
        raise SeawallError("Redis did not confirm the invalidation. Run the command again once it is reachable.")
    print(f"Invalidated {len(names)} name{'s' * (len(names) > 1)}.")
