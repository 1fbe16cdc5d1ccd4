"""`seawall mode`: show the switches, or set a mode."""

from __future__ import annotations

import argparse

from seawall import ConfigError
from seawall.cli import terminal
from seawall.cli.options import Commands, connect
from seawall.ops.observing import views
from seawall.ops.switching.switches import MODES


def register(commands: Commands) -> None:
    parser = terminal.command(commands, "mode", "show or set the mode of the namespace or of a function", run)
    parser.add_argument("mode", nargs="?", choices=(*MODES, "default"), help="default removes what was set")
    terminal.add_function(parser)
    parser.add_argument("--share", type=terminal.share, help="switch only this share of the keys, such as 10%%")
    parser.add_argument("--check", type=terminal.share, help="compare this share of hits with the source")
    parser.add_argument("--grace", type=terminal.duration, help="how late an invalidation may come (at first: 2s)")


def run(options: argparse.Namespace) -> int:
    receipt = None
    with connect(options) as cache:
        if options.mode is not None:
            function, share = terminal.function(cache, options), 1.0 if options.share is None else options.share
            receipt = cache.set_mode(options.mode, function, share, check=options.check, grace=options.grace)
        elif any(getattr(options, name) is not None for name in ("function", "share", "check", "grace")):
            raise ConfigError("Say which mode to set: on, shadow, off or default.")
        fleet = cache.fleet()
    data = views.switches(fleet)
    lines = [*(data["settings"] or ["namespace: on"]), *terminal.canary_lines(data["canaries"])]
    if receipt is not None:
        return terminal.show_receipt(options, receipt, data, lines)
    terminal.show(options, data, lines)
    return 0
