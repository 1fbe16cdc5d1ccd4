"""How the operators' commands print."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from seawall import Receipt
from seawall.ops.formatting import span


def warn(text: str) -> None:
    print(printable(f"seawall: {text}"), file=sys.stderr)


def show(options: argparse.Namespace, data: Any, lines: Iterable[str]) -> None:
    print(json.dumps(data, indent=2) if options.json else "\n".join(map(printable, lines)))


def show_change(options: argparse.Namespace, receipt: Receipt | None, data: dict[str, Any], lines: list[str]) -> int:
    """Returns the exit code. There is no receipt where a command only looked."""
    if receipt is not None:
        verdict = "Confirmed by every process." if receipt else "Not confirmed: Redis did not answer. Run it again."
        data, lines = {"confirmed": receipt.confirmed, **data}, [verdict, *lines]
    show(options, data, lines)
    return 0 if receipt is None or receipt else 1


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
