"""Helpers that extensions share with the core: steps, durations, checks of options, and names.

Code that can block is written once, as a generator that yields steps. `Process.run` carries them out by blocking, and
`Process.arun` on an event loop.
"""

from seawall._base.chance import backoff, chance
from seawall._base.interruptions import raise_if_interruption
from seawall._base.log import log
from seawall._base.options import refuse_unknown, text_list
from seawall._base.pipelining import run_pipelined
from seawall._base.steps import Run, Signal, Spawn, Steps, Wait, at_once
from seawall._base.units import LONGEST, Duration, milliseconds, seconds, size
from seawall._codec.packing import MAX_SIZE
from seawall._core.calls import ABSENT
from seawall._core.scope import carry_into
from seawall._decorator.signatures import returns_coroutine, signature_of
from seawall._keys.arguments import SIMPLE as SIMPLE_TYPES
from seawall._keys.names import EVERYTHING, Template, bounded, digest, function_name
from seawall._keys.names import checked as checked_names
from seawall._keys.names import parse as parse_template

__all__ = [
    "ABSENT",
    "EVERYTHING",
    "LONGEST",
    "MAX_SIZE",
    "SIMPLE_TYPES",
    "Duration",
    "Run",
    "Signal",
    "Spawn",
    "Steps",
    "Template",
    "Wait",
    "at_once",
    "backoff",
    "bounded",
    "carry_into",
    "chance",
    "checked_names",
    "digest",
    "function_name",
    "log",
    "milliseconds",
    "parse_template",
    "raise_if_interruption",
    "refuse_unknown",
    "returns_coroutine",
    "run_pipelined",
    "seconds",
    "signature_of",
    "size",
    "text_list",
]
