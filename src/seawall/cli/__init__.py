"""The `seawall` command. It exits with 0 on success, 1 on a failure or finding, and 2 on wrong usage."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from seawall.cli import commands
from seawall.errors import ConfigError, SeawallError, Unreachable


class _Version(argparse.Action):
    """argparse's own needs the version up front, and every command would pay for looking it up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"seawall {version('seawall')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="seawall", description="Look at, test and operate a Seawall cache.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    options = parser.parse_args(arguments)
    try:
        code = int(options.run(options) or 0)
        sys.stdout.flush()
        return code
    except SeawallError as error:
        print(f"seawall: {'Redis is unreachable: ' * isinstance(error, Unreachable)}{error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:  # as in `seawall top | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
    except KeyboardInterrupt:
        return 130
