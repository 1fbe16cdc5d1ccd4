"""`seawall clear`: invalidate a whole function or namespace."""

from __future__ import annotations

import argparse
import sys

from seawall import ConfigError
from seawall.cli import terminal
from seawall.cli.options import Commands, connect
from seawall.core.invalidation import invalidate
from seawall.core.names import EVERYTHING, function_name


def register(commands: Commands) -> None:
    parser = terminal.command(commands, "clear", "invalidate every value of the namespace, or of one function", run)
    terminal.add_function(parser)
    parser.add_argument("--yes", action="store_true", help="clear the whole namespace without asking")
    parser.add_argument("--replica-lag", type=terminal.duration, default=0, help="the service's replica_lag")


def run(options: argparse.Namespace) -> int:
    with connect(options, replica_lag=options.replica_lag) as cache:
        if options.function == "":
            raise ConfigError("--function is empty. Leave it out to clear the whole namespace.")
        function = terminal.function(cache, options)
        if function is None and not options.yes:
            warning = f"Every value of {cache.namespace!r} will have to be loaded again."
            if not sys.stdin.isatty() or options.json:
                raise ConfigError(f"{warning} Add --yes to go ahead.")
            if input(f"{warning} Go ahead? [y/N] ").strip().lower() not in ("y", "yes"):
                return 1
        name = EVERYTHING if function is None else function_name(function)
        receipt = cache._operate(invalidate(cache._holder.live().engine, [name]))
    return terminal.show_receipt(options, receipt, {}, [])
