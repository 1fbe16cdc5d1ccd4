"""Judges the histories of one run against promises 1, 2 and 3."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import astuple

from seawall._core.ports import OPEN_CHANGE
from verify.freshness import Confirmations, describe, is_within_outage_ttl
from verify.history.nemesis import HARMLESS
from verify.history.records import FLOOD, Failure, Hello, Load, Opening, Outage, Read, Stall, Tally, Write
from verify.service import READS, row_of

LONGEST_WAIT = 6.0  # a dead loader's fill lease, and two timeouts, with room to spare
LOADS_WITHOUT_REDIS = 16  # the `max_concurrent_loads` of the function that is flooded
SLOW = 0.9  # a call that took this long may have met a timeout, which no log line reports
RECENT = 1.0  # seconds after a confirmation
_IN_FLIGHT = 0.3  # for how long a load that an invalidation has voided may still get in another's way
# Each load of these reads a row of its own kind, is always stored, and does not expire.
_LOADED_ONCE = ("item", "tagged", "late", "named", "stock", "page")


@dataclass
class Verdict:
    counts: Counter = field(default_factory=Counter)
    peaks: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)

    def __add__(self, other):
        return Verdict(self.counts + other.counts, self.peaks | other.peaks, self.violations + other.violations)

    def note(self, what, size):
        self.counts[what] += 1
        self.peaks[what] = max(self.peaks[what], size)

    def violate(self, what, size, text):
        self.note(what, size)
        if self.counts[what] <= 5:
            self.violations.append(f"{what}: {text}")


class Spans:
    """A set of moments."""

    def __init__(self, spans):
        self._starts, self._ends = [], []
        for start, end in sorted(spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def within(self, start, end):
        first, last = bisect.bisect_left(self._ends, start), bisect.bisect_right(self._starts, end)
        return [(max(self._starts[i], start), min(self._ends[i], end)) for i in range(first, last)]


class Process:
    def __init__(self, records):
        self._records = defaultdict(list)
        for record in records:
            self._records[type(record)].append(record)
        (self.hello,) = self[Hello]
        changes = [*sorted(self[Outage], key=lambda outage: outage.time), Outage(math.inf, True)]
        self.outages = [(one.time, then.time) for one, then in itertools.pairwise(changes) if not one.is_over]

    def __getitem__(self, kind):
        return self._records[kind]

    def calls(self):
        return sorted(map(astuple, self[Read]))


def judge(histories, faults):
    processes, verdict = [Process(records) for records in histories if records], Verdict()
    writes = sorted((write for process in processes for write in process[Write]), key=lambda write: write.ended)
    stalls = [(stall.began, stall.ended) for process in processes for stall in process[Stall]]
    verdict.counts.update(faults=len(faults), confirmed=sum(write.confirmed for write in writes))
    for process in processes:
        for tally in process[Tally][-1:]:
            verdict.counts.update(tally.counts)
        for failure in process[Failure]:
            verdict.violate("errors", 0, failure.text)
    _judge_reads(verdict, processes, writes, faults)
    _count_first_reads(verdict, processes, writes)
    slow = _judge_waits(verdict, processes, Spans(stalls))
    _judge_floods(verdict, processes, faults)
    harmful = [(fault.began, fault.ended) for fault in faults if fault.kind not in HARMLESS]
    # An outage that never ended is that of a process which was killed, or of a forked child that left.
    outages = [(start, end if end < math.inf else start + 3) for p in processes for start, end in p.outages]
    _judge_loads(verdict, processes, writes, Spans([*harmful, *outages, *stalls, *slow]))
    return verdict


def _judge_reads(verdict, processes, writes, faults):
    confirmations, voided_at = Confirmations(), {}
    for write in writes:
        if write.confirmed:
            confirmations.add(write.row, write.version, write.ended)
    deposed = Spans((fault.began, fault.ended) for fault in faults if fault.kind == "depose")
    for process in processes:
        outages = Spans(process.outages)
        verdict.counts["reads"] += sum(read.id < FLOOD for read in process[Read])  # nobody writes the others
        for began, ended, name, id, seen in process.calls():
            if (voided := voided_at.get(seen)) is None:
                voided = voided_at[seen] = confirmations.voided(seen)
            if began <= voided:
                continue
            is_cut_off = outages.within(began, ended) or ended - began > SLOW
            if is_cut_off and is_within_outage_ttl(began, voided, seen, process.hello.outage_ttl):
                verdict.note("within outage_ttl", began - voided)
            elif deposed.within(began, began) and deposed.within(voided, voided):
                verdict.note("from a deposed primary", began - voided)
            else:
                text = describe(f"{name}({id})", seen, began - voided)
                verdict.violate("stale", began - voided, f"{text}, {_where(process, began, faults)}")


def _count_first_reads(verdict, processes, writes):
    """Those reads that are a process's first of a key since one of its rows was confirmed, a moment ago."""
    confirmed = defaultdict(list)
    for write in writes:
        if write.confirmed:
            confirmed[write.row].append((write.ended, write.ended))
    moments = {row: Spans(spans) for row, spans in confirmed.items()}
    for process in processes:
        last = {}
        for began, _, name, id, seen in process.calls():
            since, last[name, id] = max(last.get((name, id), 0.0), began - RECENT), began
            verdict.counts["first reads"] += any(
                moments[row].within(since, began) for row, *_ in seen if row in moments
            )


def _judge_waits(verdict, processes, stalls):
    """Returns the slow calls. Time in which a worker did not run is not the cache's doing."""
    slow = []
    for process in processes:
        for began, ended, name, id, _ in process.calls():
            if ended - began > SLOW:
                slow.append((began, ended))
                wait = ended - began - sum(end - start for start, end in stalls.within(began, ended))
                verdict.note("slow calls", wait)
                if wait > LONGEST_WAIT:
                    verdict.violate("long waits", wait, f"{name}({id}) took {wait:.1f} s from {began:.3f}")
    return slow


def _judge_floods(verdict, processes, faults):
    for fault, process in itertools.product(faults, processes):
        start, end = fault.isolation
        if process.hello.slot in fault.isolated:
            loads = [load for load in process[Load] if load.id >= FLOOD and start < load.asked and load.began < end]
            changes = sorted([*((load.began, 1) for load in loads), *((load.ended, -1) for load in loads)])
            if most := max(itertools.accumulate(change for _, change in changes), default=0):
                verdict.note("floods", most)
            if most > LOADS_WITHOUT_REDIS:
                verdict.violate("unbounded loads", most, f"{most} at a time, {_where(process, start, faults)}")


def _judge_loads(verdict, processes, writes, disturbed):
    """Between one load of a key and the next, something must have invalidated it or gone wrong."""
    loads, touched = defaultdict(list), defaultdict(list)
    for load in itertools.chain.from_iterable(process[Load] for process in processes):
        if load.kind in _LOADED_ONCE and load.id < FLOOD:
            loads[load.kind, load.id].append(load)
    for write in writes:
        touched[None if write.is_wide else write.row].append((write.began, write.ended + _IN_FLIGHT))
    ends = {write.began: write.ended for write in writes}
    for opening in itertools.chain.from_iterable(process[Opening] for process in processes):
        verdict.counts["changes"] += 1
        if disturbed.within(opening.time, end := ends.get(opening.time, opening.time + SLOW)):  # its close may be lost
            touched[opening.row].append((opening.time, end + OPEN_CHANGE + _IN_FLIGHT))
    # A write that was under way when the run ended has left no record.
    last = min((max(w.ended for w in own) for own in _writes_by_slot(processes)), default=math.inf)
    for (kind, id), same in loads.items():
        invalidated = Spans(span for row in (None, *(row_of(k, id) for k in READS[kind])) for span in touched[row])
        same.sort(key=lambda load: load.began)
        for earlier, load in zip([same[0], *same], same, strict=False):
            since = min(earlier.asked, load.asked) if earlier.asked else earlier.began - SLOW
            if load.began > last or disturbed.within(since, load.began):
                continue
            verdict.counts["judged loads"] += 1
            if load is not earlier and not invalidated.within(since, load.began):
                text = f"{kind}({id}) at {load.began:.3f}, {load.began - earlier.began:.3f} s after the last"
                verdict.violate("needless loads", 0, text)


def _writes_by_slot(processes):
    writes = defaultdict(list)
    for process in processes:
        writes[process.hello.slot] += process[Write]
    return filter(None, writes.values())


def _where(process, time, faults):
    before = [f", {time - fault.began:.2f} s into {fault.kind}" for fault in faults if fault.began <= time]
    return f"in worker {process.hello.slot} at {time:.3f}{''.join(before[-1:])}"
