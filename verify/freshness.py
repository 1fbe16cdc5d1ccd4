"""Promise 1 as a test of one read. Exploration and the history checker share it."""

import bisect
import math
from collections import defaultdict


class Confirmations:
    """When the invalidation that followed each write was confirmed."""

    def __init__(self):
        self._rows = defaultdict(lambda: ([], []))

    def add(self, row, version, time):
        """Call it in order of time. Confirming one version confirms the earlier ones too."""
        versions, times = self._rows[row]
        if not versions or version > versions[-1]:
            versions.append(version)
            times.append(time)

    def voided(self, seen):
        """From when on no call may return a value made from these `(row, version, time of reading)`."""
        moment = math.inf
        for row, version, _ in seen:
            versions, times = self._rows[row]
            if (at := bisect.bisect_right(versions, version)) < len(versions):
                moment = min(moment, times[at])
        return moment


def is_within_outage_ttl(began, voided, seen, outage_ttl):
    """The limit for a process that is cut off: it last verified the value before it was voided, or it loaded it."""
    return began <= max(voided, *(time for *_, time in seen)) + outage_ttl


def describe(call, seen, lateness):
    rows = ", ".join(f"{row} v{version}" for row, version, _ in seen)
    return f"{call} gave {rows}, voided {lateness * 1000:,.3f} ms before the call"
