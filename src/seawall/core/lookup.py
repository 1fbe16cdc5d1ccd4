"""The way of a call, from miss to fill.

Try the local tier, the host tier, then Redis. Join the key's flight, or lead it: take the name's stamp and the fill
lease, load, and keep the value if nothing that it depends on was invalidated since the load was born. `hits` and
`stored` have the details of reading a tier, `source` those of calling the loader, and `fills` those of keeping.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from seawall.core import fills, hits, source, stored
from seawall.core.batches import NoTurn
from seawall.core.calls import ABSENT, Call
from seawall.core.engine import log
from seawall.core.errors import RedisError
from seawall.core.flights import Flight
from seawall.core.interruptions import is_callers_own, raise_if_interruption
from seawall.core.policy import backoff
from seawall.core.ports import Claim
from seawall.core.steps import Signal, Spawn, Steps, Wait, or_else
from seawall.core.together import together

_MOST_IN_BACKGROUND = 16
_TANGLED_WAIT = 1.0
_STAMP_MARGIN = 10.0  # stamps are taken before the load, and must outlive the entry that it makes


def lookup(call: Call) -> Steps[Any]:
    if call.scope is not None and call.scope.skips(call):
        yield from source.uncached(call)
        return call.value
    yield from find((call,))
    if not call.answered:
        yield from miss(call)
    return call.value


def find(calls: Sequence[Call]) -> Steps[None]:
    """Answer those calls to one function that need no load: from a tier, or by the guard."""
    function, engine = calls[0].function, calls[0].engine
    reader, host = engine.reader, engine.host
    trusted, failure = reader.holds and reader.is_trusted(), None
    if not trusted and (reader.holds or not reader.epoch) and not calls[0].offline:
        failure = yield from reader.renew()
        trusted = reader.holds and failure is None
    remote = []
    for call in calls:
        call.trusted = trusted
        if failure is not None:
            call.cut_off = True
            engine.fail(call, failure)
        elif engine.backlog.names:
            call.offline = True  # Redis still holds what we invalidated
        if engine.local.capacity and hits.from_local(call):
            continue
        if function.guard is not None and hits.from_guard(call, function.guard):
            continue
        if call.offline or call.held is not None:
            continue
        if host is not None and trusted and not stored.from_host(call, host) and host.wants_recall:
            yield from host.recall()
            stored.from_host(call, host)
        # A flight that is a refresh shows that Redis has a value, which this call can serve instead of waiting.
        flight = engine.flights.flying.get(call.key)
        if not (call.answered or call.held or call.is_absent) and (flight is None or flight.call.held is not None):
            remote.append(call)
    if remote and not (function.missed and _claims_at_once(calls)):
        yield from stored.from_redis(remote)


def _claims_at_once(calls: Sequence[Call]) -> bool:
    """After a miss the next call will likely miss too, and a claim returns the entry if it does not."""
    call = calls[0]
    return len(calls) == 1 and call.key not in call.engine.flights.flying and not call.recipe.policy.background


def miss(call: Call) -> Steps[None]:
    """Get the value from a flight: another caller's if there is one, or else our own."""
    engine = call.engine
    call.deadline = engine.now() + call.recipe.policy.timeout
    arrival = None
    if call.scope is not None and (caller := call.scope.running()) is not None and caller.function is not None:
        caller.function.callees.add(call.function)
    try:
        while not call.answered:
            if call.held is not None and engine.flights.is_resting(call.key) and hits.from_held(call):
                return
            flight = engine.flights.join(call)
            if flight.call is call:
                yield from _take_off(call, flight)
            elif not hits.from_held(call):
                if arrival is None:
                    # A waiter may take only what was still good when it arrived, so the ledger must reach that far.
                    if not call.trusted and not call.cut_off and (failure := (yield from engine.reader.renew())):
                        engine.fail(call, failure)
                    arrival = engine.ledger.tick
                    if flight.is_outdated():
                        continue
                if call.scope is not None and (outer := call.scope.running()) is not None and outer.may_lend():
                    flight.lent.fire()  # or it might queue for the very permit that we hold
                yield Wait([flight.landed], patience := _patience(call))
                if flight.landed.fired:
                    yield from hits.from_flight(call, flight, arrival)
                elif patience < call.deadline or not (yield from source.give_up(call)):
                    yield from lead(call, Flight(call))
    except BaseException:
        if call.flight is not None:
            engine.flights.land(call.flight)
        raise
    if call.sampled and call.value is not None and call.function.guard is not None:
        yield from call.function.guard.refute(call.name)


def lead(call: Call, flight: Flight) -> Steps[None]:
    engine = call.engine
    engine.ledger.pins[flight] = engine.ledger.tick
    try:
        claim = yield from _claim(call, flight)
        if claim is not None:
            yield from _load(call, flight, claim)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from fills.release(flight, passed=isinstance(error, Exception) and not is_callers_own(error))
        raise
    else:
        yield from fills.release(flight, passed=flight.frame is not None)
    finally:
        engine.flights.land(flight)


def _claim(call: Call, flight: Flight) -> Steps[Claim | None]:
    """Win the right to load, or return None once the call is answered in another way."""
    engine, policy = call.engine, call.recipe.policy
    keep = policy.ttl + policy.stale_ttl + _STAMP_MARGIN
    if call.held is None and engine.reader.holds and hits.from_local(call):
        return None  # A missed, B filled and landed, and only then did A look for a flight
    for attempt in count():
        if call.offline:
            break
        flight.born = engine.ledger.tick
        bell = engine.bells[call.key] = Signal()
        try:
            job = engine.shared.claim(call, call.tags(), keep)
            # Without a lease the ledger may lag, and an old event would look as if it came during the load.
            claim: Claim = (
                (yield from job)
                if call.trusted
                else (yield from together([job, engine.reader.catch_up()], engine.now))[0]
            )
            if claim.stored is not None:
                flight.entry = yield from stored.from_redis([call], claim, flight.born)
                if flight.entry is not None:
                    flight.kept = True
                    return None
            elif not claim.busy:
                return claim
            elif hits.from_held(call):
                engine.flights.rest(call.key, 0.01, 0.1)
                return None
            elif engine.now() < (patience := _patience(call)):
                call.waited = True
                yield Wait([bell], min(patience, engine.now() + backoff(attempt, 0.02, 0.3)))
            else:
                return None if patience >= call.deadline and (yield from source.give_up(call)) else claim
        except RedisError as error:
            engine.fail(call, error)
        finally:
            engine.bells.pop(call.key, None)
    return Claim()


def _patience(call: Call) -> float:
    """Until when the call waits for another's load, before it loads for itself or gives up.

    Item 3 needs 2, which needs 1, which is in one batch with 3: all wait, though the data has no cycle. No process
    sees the whole of such a ring, so the waits that could be part of one are short.
    """
    if call.scope is None or call.scope.running() is None or not call.function.is_tangled():
        return call.deadline
    return call.deadline - max(call.recipe.policy.timeout - _TANGLED_WAIT, 0)


def _load(call: Call, flight: Flight, claim: Claim) -> Steps[None]:
    flight.claim = claim
    if claim.lease is not None:
        call.engine.flights.leased.add(flight)
    frame = flight.frame = source.begin(call)
    frame.lent += (flight.lent,)
    try:
        value = yield from source.load(call, frame)
        yield from fills.keep(flight, claim, frame, value)
    except NoTurn:
        flight.frame = None
        yield from source.give_up(call, or_raise=True)
    except Exception as error:
        raise_if_interruption(error)
        flight.error, flight.traceback = error, error.__traceback__
        yield from hits.despite(call, error, frame)
    else:
        # The values of one batch may have parts in common, and go to different callers.
        if call.batches is not None and flight.entry and (own := hits.value_of(call, flight.entry)) is not ABSENT:
            value = own
        call.loaded = True
        hits.from_load(call, flight, value)


def _take_off(call: Call, flight: Flight) -> Steps[None]:
    flights = call.engine.flights
    context = None
    if call.recipe.policy.background and call.held is not None and not call.function.refreshes_inline:
        context = call.recipe.vary.for_background(call.suffix)
    if context is None or not hits.from_held(call):
        yield from lead(call, flight)
    elif sum(not other.is_stranded() for other in flights.in_background.copy()) >= _MOST_IN_BACKGROUND:
        flights.land(flight)  # a later caller will start it
    else:
        flights.in_background.add(flight)
        flight.call, flight.thread = call.detached(), 0
        yield Spawn(or_else(_in_background(flight), lambda: flights.land(flight)), context)
        call.flight = None


def _in_background(flight: Flight) -> Steps[None]:
    call = flight.call
    try:
        if call.recipe.vary.is_current(call.suffix):
            yield from lead(call, flight)
        else:  # the context is kept by thread
            call.function.refreshes_inline = True
            call.engine.flights.land(flight)
    except Exception:
        log.warning("The background refresh of %r failed.", flight.call.name, exc_info=True)
    finally:
        if flight.call.blocking:
            flight.call.engine.settings.tidy_thread()
