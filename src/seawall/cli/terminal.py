"""What the operators' commands have in common: their options, and printing."""

from __future__ import annotations

import argparse
import difflib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from seawall import Cache, ConfigError, Receipt
from seawall.cli.options import Commands, add_connection
from seawall.core.names import bounded
from seawall.ops.words import span


def command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int], *, connects: bool = True
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    if connects:
        add_connection(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)
    return parser


def add_function(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--function", metavar="KEY", help='a function\'s key, such as "product:{id}" (default: all)')
    parser.add_argument("--force", action="store_true", help="accept a function that no process has called yet")


def function(cache: Cache, options: argparse.Namespace) -> str | None:
    """A misspelt function or namespace would be switched without any effect, in the middle of an incident."""
    name: str | None = options.function
    if not options.force:
        fleet = cache.fleet()
        if not fleet.functions and not fleet.processes:
            print(f"seawall: No process has used the namespace {cache.namespace!r}. Is it misspelt?", file=sys.stderr)
        known = [*fleet.functions, *fleet.switches.rules, *fleet.switches.canaries]
        if name is not None and bounded(name) not in known:
            close = difflib.get_close_matches(name, known, 1, 0.4)
            hint = f"Did you mean {close[0]!r}?" if close else "`seawall stats` lists them."
            raise ConfigError(f"No process has called a function {name!r}. {hint} Add --force to go ahead.")
    return name


def duration(text: str) -> float | str:
    """A bare number is seconds, as in Python."""
    try:
        return float(text)
    except ValueError:
        return text


def share(text: str) -> float:
    """0.1 or 10%."""
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def show(options: argparse.Namespace, data: Any, lines: Iterable[str]) -> None:
    print(json.dumps(data, indent=2) if options.json else "\n".join(map(printable, lines)))


def show_receipt(options: argparse.Namespace, receipt: Receipt, data: dict[str, Any], lines: Iterable[str]) -> int:
    verdict = "Confirmed by every process." if receipt else "Not confirmed: Redis did not answer. Run it again."
    show(options, {"confirmed": receipt.confirmed, **data}, [verdict, *lines])
    return 0 if receipt else 1


def printable(text: str) -> str:
    """Names come from the service's users, and a terminal would obey the control characters in them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """The first column is text, and the others are figures."""
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]


def rate(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def time(seconds: float | None) -> str:
    return "-" if seconds is None else span(seconds)


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MB" if count >= 2**20 else f"{count / 1024:.0f} KB"


def canary_lines(canaries: list[dict[str, Any]]) -> list[str]:
    lines = []
    for canary in canaries:
        lines.append(
            f"Canary on {canary['function'] or 'the namespace'}: {canary['trying']}, {span(canary['age'])} old"
        )
        rows = [
            [name, rate(side["hit_rate"]), time(side["mean"]), *(f"{side[column]:,.0f}" for column in _SIDE)]
            for name in ("canary", "control")
            for side in [canary[name]]
        ]
        lines += table(["side", "hit rate", "mean time", *_SIDE], rows)
    return lines


_SIDE = ("calls", "loads", "errors", "checks", "mismatches")
