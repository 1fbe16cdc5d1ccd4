"""Seeded schedules over Seawall's own generators and scripts, and the same with each rule of the protocol removed."""

import argparse
import functools
import os
import sys
from collections import Counter

from verify.explorer.explorer import Explorer
from verify.rules import FOCUS, RULES
from verify.tables import table

COLUMNS = ("steps", "faults", "confirmed", "dead writers", "reads", "within outage_ttl")


def explore(play, seeds, replay):
    totals = {"single": Counter(), "cluster": Counter()}
    for seed in seeds:
        outcome = play(seed)
        totals[outcome.plan.topology].update(outcome.counts, schedules=1, failures=bool(outcome.failure))
        if outcome.failure:
            print(f"Seed {seed}: {outcome.failure}\n  Replay: {replay} {seed}", flush=True)
    columns = ("schedules", *COLUMNS, "failures")
    table(["topology", *columns], ([name, *(f"{total[c]:,}" for c in columns)] for name, total in totals.items()))
    return any(total["failures"] for total in totals.values())


def remove_rules(explorer, seeds, rules):
    """A seed counts only if it fails without the rule and passes with it."""
    missed = []

    def row(rule):
        play = functools.partial(explorer.play, **FOCUS.get(rule, {}))
        for seed in seeds:
            failure = play(seed, rule).failure
            if failure and "voided" in failure and not play(seed).failure:
                return [rule, seed, failure]
        missed.append(rule)
        return [rule, "none", ""]

    table(["rule removed", "first seed that shows it", "stale read"], map(row, rules))
    return bool(missed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--schedules", type=int, default=1500)
    parser.add_argument("--replay", type=int, metavar="SEED", help="print every step of one schedule")
    parser.add_argument("--without", choices=RULES, help="remove this rule")
    parser.add_argument("--rules", nargs="*", choices=RULES, help="remove each in turn, until a schedule shows it")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of names decides the order of commands
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    seeds = range(options.first, options.first + options.schedules)
    with Explorer() as explorer:
        play = functools.partial(explorer.play, removed=options.without, **FOCUS.get(options.without, {}))
        if options.replay is not None:
            outcome = play(options.replay)
            print(outcome.story())
            return bool(outcome.failure)
        if options.rules is not None:
            return remove_rules(explorer, seeds, options.rules or RULES)
        removed = f" --without '{options.without}'" if options.without else ""
        return explore(play, seeds, f"bench/run explore{removed} --replay")


if __name__ == "__main__":
    raise SystemExit(main())
