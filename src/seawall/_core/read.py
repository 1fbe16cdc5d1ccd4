"""The way of a call, up to the point at which it has the right to load. `load` has the rest.

1. `lookup` hears from Redis if that is overdue, and passes the call through any wrappers.
2. `find` tries the local tier, the guard, the host tier and Redis. `hits` has the details of each.
3. `miss` joins the key's flight in this process, or leads one.
4. `lead` claims the fill lease, which makes it the one loader among all processes, and hands over to `load`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from operator import attrgetter
from typing import Any

from seawall._base.chance import backoff
from seawall._base.interruptions import is_callers_own
from seawall._base.log import log
from seawall._base.pipelining import run_pipelined
from seawall._base.steps import Spawn, Steps, Wait, or_else
from seawall._codec.entry import UNSTAMPED
from seawall._codec.orms import Unbound
from seawall._codec.values import Unreadable
from seawall._core import batches, hits, leases, load
from seawall._core.calls import ABSENT, Call, count_failure
from seawall._core.events import Answered, Hit
from seawall._core.flights import Flight
from seawall._core.functions import Function, Wrapper
from seawall._core.ledger import Moment
from seawall._core.ports import Claim
from seawall._core.provenance import bound
from seawall._core.requests import Request, Result
from seawall._core.scope import current
from seawall.errors import RedisError

_MOST_IN_BACKGROUND = 16
_DEADLOCK_WAIT = 1.0
_STAMP_MARGIN = 10.0  # stamps are taken before the load, and must outlive the entry that it makes


def lookup_value(function: Function, request: Request, *, is_absent: bool = False) -> Steps[Any]:
    """The value for a single call."""
    job = lookup(function, (request,), is_absent=is_absent)
    if request.gathering is not None:
        job = batches.approach(request.gathering, function, job)
    return (yield from job)[0].value


def lookup(function: Function, requests: Sequence[Request], *, is_absent: bool = False) -> Steps[list[Result]]:
    """Answer requests to one function. With `is_absent`, a fast path has just found that Redis has none of them."""
    engine, scope = function.engine, current.get()
    began = Moment(engine.ledger, engine.reader.settled)  # the notice for a local hit may be on its way
    try:
        if scope is not None and scope.bypasses and any(scope.skips(engine.settings, each) for each in requests):
            results = yield from _each(_calls(function, requests), load.bypass)
        else:
            hit = None
            if not engine.reader.is_current() and all(wrapper.needs_redis for wrapper in function.wrappers):
                requests, hit = yield from _hear_from_redis(function, requests)
            if hit is not None:
                results = [hit]
            elif engine.reader.is_suspended:
                results = yield from Lookup(function).load(requests)
            elif wrappers := function.wrappers:
                results = yield from Lookup(function, wrappers).get(requests)
            else:
                results = yield from _get(_calls(function, requests), is_absent)
    except Exception:
        engine.called.extend([request.name for request in requests])
        raise
    for index, result in enumerate(results):
        if type(result.value) is Unbound:
            try:
                results[index] = bound(result, requests[index], began)
            except Unreadable:  # a reload has changed one of its classes
                (results[index],) = yield from Lookup(function).load([requests[index]])
        if result.source == "local":  # those are counted in their entry
            engine.report_evicted_hits()
        elif result.entry is not None or result.value is not None or result.source != "load":  # else nothing to cache
            engine.called.append(requests[index].name)
    if engine.listeners.watch_calls:
        for request, result in zip(requests, results, strict=True):
            if result.source == "host" or result.source == "redis":
                engine.listeners.emit(Hit(function.name[1:], request.name, result.source, 1))
            engine.listeners.emit(Answered(request, result))
    return results


def find(calls: Sequence[Call], *, is_absent: bool = False, local_only: bool = False) -> Steps[None]:
    """Answer those calls to one function that need no load: from a tier, or by the guard."""
    function, engine = calls[0].function, calls[0].engine
    reader, host = engine.reader, None if engine.backlog.names else engine.host
    trusted, failure = reader.holds and reader.is_trusted(), None
    if local_only and not trusted:
        return
    if not trusted and (reader.holds or not reader.epoch) and not calls[0].offline:
        failure = yield from reader.renew()
        trusted = reader.holds and failure is None and not reader.is_suspended
    unheld: list[Any] = []
    for call in calls:
        call.trusted = trusted
        if failure is not None:
            call.cut_off = True
            call.fail(failure)
        elif engine.backlog.names and engine.backlog.has_any([call.request.name, *call.request.tags]):
            call.offline = True  # Redis still holds what we invalidated
        if engine.local.capacity:
            hits.from_local(call, unheld)
    if local_only:
        return
    if unheld:
        yield from hits.from_unheld(unheld)
    remote = []
    for call in calls:
        if call.result is not None or (function.guard is not None and hits.from_guard(call, function.guard)):
            continue
        if call.offline or call.stale is not None:
            continue
        if host is not None and trusted and not hits.from_host(call, host) and host.wants_earlier:
            yield from reader.recall(host)
            hits.from_host(call, host)
        # A flight that is a refresh shows that Redis has a value, which this call can serve instead of waiting.
        flight = engine.flights.flying.get(call.request.key)
        if call.result is None and call.stale is None and not is_absent and (flight is None or flight.is_refresh):
            remote.append(call)
    if remote and not (function.expects_miss and len(calls) == 1 and _may_claim_at_once(calls[0])):
        yield from hits.from_redis(remote)


def miss(call: Call) -> Steps[None]:
    """Get the value from a flight: another caller's if there is one, or else our own."""
    engine, request, flights = call.engine, call.request, call.engine.flights
    call.deadline = engine.now() + call.timeout
    if (running := call.running) is not None:
        running.caller.note_callee(call.function)
    arrival = call.arrival = Moment(engine.ledger)
    try:
        while call.result is None:
            if call.stale is not None and flights.is_refresh_delayed(request.key) and call.serve_stale():
                return
            is_alone = (running is not None and call.is_within_own_batch()) or call.gave_way > 1
            own = call.flight = Flight(request, engine.ledger, is_refresh=call.spare is not None, batches=call.batches)
            flight = own if is_alone or not request.waits_for_others else flights.join(own, arrival)
            if flight is own:
                yield from (lead(call, own) if call.stale is None else _refresh(call, own))
            elif not call.serve_stale():
                flight.note_arrival(arrival)
                patience = _patience(call)
                if running is not None:
                    if not running.may_lend_permit():  # a permit's holder may yet come to wait for us
                        yield Wait([flight.landed, *running.lent], patience)
                    if running.may_lend_permit():
                        flight.lent.fire()  # or it might queue for that very permit
                yield Wait([flight.landed], patience)
                if flight.landed.fired:
                    yield from _take_from(flight, call)
                elif patience < call.deadline or not (yield from load.give_up(call)):
                    yield from lead(call, own)
    except BaseException:
        if call.flight is not None:
            flights.land(call.flight)
        raise
    if call.is_sample and call.result.value is not None and call.function.guard is not None:
        yield from call.function.guard.refute(request.name)


def lead(call: Call, flight: Flight) -> Steps[None]:
    flight.born.pin(flight)
    try:
        if (claim := (yield from _claim(call, flight))) is not None:
            yield from load.load_and_fill(call, flight, claim)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from leases.release(call, flight, passed=isinstance(error, Exception) and not is_callers_own(error))
        raise
    else:
        if flight.won is not None:
            yield from leases.release(call, flight, passed=flight.load is not None)
    finally:
        call.engine.flights.land(flight)


def _claim(call: Call, flight: Flight) -> Steps[Claim | None]:
    """Win the right to load, or return None once the flight has its value in another way."""
    engine, request, policy = call.engine, call.request, call.request.spec.policy
    keep = policy.ttl + policy.stale_ttl + _STAMP_MARGIN
    if call.spare is None and engine.reader.holds and hits.from_local(call):
        return None  # A missed, B filled and landed, and only then did A look for a flight
    awaited = None
    for attempt in count():
        if call.offline:
            break
        flight.restart(is_refresh=call.spare is not None)
        try:
            filled = engine.notifications.expect_fill(request.key)
            claim = yield from engine.backend.claim(request, call.seen, keep)
            if claim.hold is not None and not engine.reader.note_epoch(claim.hold.epoch, claim.hold.position):
                yield from engine.reader.catch_up()
                continue
            if claim.stored is not None:
                if (entry := (yield from hits.from_redis([call], claim, flight.born))) is not None:
                    flight.succeed(entry, flight.born.time, kept=True, came_from_peer=call.waited > 0)
                    yield from load.check_for_waiters(call, flight)
                    return None
            elif claim.busy is None:
                return claim
            elif call.serve_stale():
                engine.flights.delay_refresh(request.key, 0.01, 0.1)
                return None
            elif not request.waits_for_others:
                return claim
            elif claim.busy != awaited and call.waited >= 2:
                return claim  # two loads of other processes gave it nothing, and nobody waits for a third
            elif engine.now() < (patience := _patience(call)):
                call.waited, awaited = call.waited + (claim.busy != awaited), claim.busy
                first = min(call.arrival, flight.first_arrival or call.arrival, key=attrgetter("serial"))
                if first.time >= claim.busy_since:  # so that load is of use only if it is stored
                    yield Wait([filled], min(patience, engine.now() + backoff(attempt, 0.02, leases.POLL)))
                elif (yield from leases.await_result(call, flight, claim, filled, patience, first)):
                    return None
            else:
                return None if patience >= call.deadline and (yield from load.give_up(call)) else claim
        except RedisError as error:
            call.fail(error)
        finally:
            engine.notifications.forget_fill(request.key, None)
    if call.spare is not None and call.spare.entry.stamp == UNSTAMPED and hits.from_local(call):
        engine.flights.delay_refresh(request.key)  # it was due only for a stamp, and none is to be had
        return None
    return Claim()


def _take_from(flight: Flight, call: Call) -> Steps[None]:
    """Take another caller's result, unless it may have been invalidated before this caller arrived."""
    running, entry, error, arrival = flight.load, flight.entry, flight.error, call.arrival
    if (entry is None and error is None) or (running is not None and not running.is_shared):
        return  # not even an unshared load's error, which may come from uncommitted rows
    if error is not None and call.stale is None and is_callers_own(error):
        call.gave_way += 1  # it shares one more load, and after that makes its own
        return
    if call.offline or not flight.is_good_for(arrival):
        if flight.is_cut_off and not call.offline:
            yield from call.renew_lease()
        if not _may_take_unchecked(flight, call, arrival):
            return
    source: Any = "shared" if running is not None or flight.came_from_peer else "redis"
    call.count_hit(source)
    if entry is not None:
        if (value := call.decode(entry)) is not ABSENT:
            load.answer_from(flight, call, value, source)
    elif error is not None and running is not None:
        # From the load's own traceback, or each waiter would add to the last one's.
        yield from load.serve_stale_or_raise(call, error.with_traceback(flight.traceback), running)


def _may_take_unchecked(flight: Flight, call: Call, arrival: Moment) -> bool:
    """A process that is cut off from Redis shares a load that is under way, within `outage_ttl` of its end."""
    if not call.offline or call.engine.reader.is_trusted():
        return flight.is_good_for(arrival)
    if not flight.is_good_for(arrival) and flight.is_outdated():
        return False
    # Redis may have held the leader up after it had its result, and we cannot tell what has happened since.
    return arrival.time <= (flight.verified if flight.load is None else flight.load.ended) + call.outage_ttl


def _refresh(call: Call, flight: Flight) -> Steps[None]:
    """Lead the flight for a value that is due. With `background`, serve that value and leave the load to a twin."""
    request, flights, context = call.request, call.engine.flights, None
    assert call.stale is not None
    is_wanted = request.stale_policy.refreshes_in_background(call.stale, request.spec.policy.background)
    if is_wanted and not call.function.refreshes_inline:
        context = request.spec.vary.for_background(request.context_suffix)
    if context is None or not call.serve_stale():
        yield from lead(call, flight)
    elif sum(not other.is_stranded() for other in flights.in_background.copy()) >= _MOST_IN_BACKGROUND:
        flights.land(flight)  # a later caller will start it
    else:
        twin = call.detached()
        flights.send_to_background(flight, twin.request)
        yield Spawn(or_else(_in_background(twin, flight), lambda: flights.land(flight)), context)
        call.flight = None


def _in_background(call: Call, flight: Flight) -> Steps[None]:
    try:
        if call.request.spec.vary.is_current(call.request.context_suffix):
            yield from lead(call, flight)
        else:  # the context is kept by thread
            call.function.stop_refreshing_in_background()
            call.engine.flights.land(flight)
    except Exception:
        log.warning("The background refresh of %r failed.", call.request.name, exc_info=True)


def _patience(call: Call) -> float:
    """Until when the call waits for another's load, before it loads for itself or gives up.

    Item 3 needs 2, which needs 1, which is in one batch with 3: all wait, though the data has no cycle. No process
    sees the whole of such a ring, so the waits that could be part of one are short.
    """
    if call.running is None or not call.function.may_deadlock():
        return call.deadline
    return call.deadline - max(call.request.spec.policy.timeout - _DEADLOCK_WAIT, 0)


def _may_claim_at_once(call: Call) -> bool:
    """After a miss the next call will likely miss too, and a claim returns the entry if it does not."""
    request = call.request
    return request.spec.policy.claims_after_miss and request.key not in call.engine.flights.flying


def _hear_from_redis(function: Function, requests: Sequence[Request]) -> Steps[tuple[Sequence[Request], Result | None]]:
    """Catch up before the wrappers are chosen, since a switch may have been set meanwhile.

    A renewal costs Redis more than a read. So a quiet process first tries for a Redis hit, which needs no lease.
    """
    reader = function.engine.reader
    if len(requests) == 1 and reader.may_read_without_lease() and _has_only_redis(function, requests[0]):
        call = Call(function, requests[0], None)
        yield from hits.from_redis([call], unless_behind=True)
        if call.result is not None or call.offline:
            return [call.request.changed(offline=call.offline, cut_off=call.cut_off)], call.result
    if (failure := (yield from reader.renew())) is None:
        return requests, None
    if not reader.holds and reader.epoch:
        reader.put_off_asking()
        return requests, None
    for request in requests:
        count_failure(function, request.name, failure)
    return [request.changed(offline=True, cut_off=True) for request in requests], None


def _has_only_redis(function: Function, request: Request) -> bool:
    """Whether nothing nearer than Redis could answer the request, or has a say in it."""
    engine = function.engine
    if function.wrappers or function.guard or engine.host or engine.backlog.names or current.get():
        return False
    return not (request.offline or function.expects_miss) and engine.local.get(request.key) is None


def _calls(function: Function, requests: Sequence[Request]) -> list[Call]:
    scope = current.get()
    return [Call(function, request, scope) for request in requests]


def _get(calls: list[Call], is_absent: bool = False) -> Steps[list[Result]]:
    yield from find(calls, is_absent=is_absent)
    if len(calls) > 1 or not calls[0].request.is_single:
        return (yield from _each(calls, miss))
    if calls[0].result is None:
        yield from miss(calls[0])
    return [calls[0].result]  # type: ignore[list-item]


def _each(calls: list[Call], answer: Any) -> Steps[list[Result]]:
    """Answer those calls that have no result yet: together if they have a batch loader, and otherwise in turn."""
    pending = [call for call in calls if call.result is None]
    if pending and pending[0].request.spec.batch is not None and not pending[0].request.is_single:
        gathering: dict[Any, Any] = {}
        for call in pending:
            call.batches = gathering
        yield from run_pipelined([answer(call) for call in pending], calls[0].engine.now)
    else:  # the loads may share a session, and one may need another's key
        cut_off = False
        for call in pending:
            if cut_off:  # one timeout is enough for the whole list
                call.offline = call.cut_off = True
            yield from answer(call)
            cut_off = call.cut_off
    return [call.result for call in calls]  # type: ignore[misc]


class Lookup:
    """What a wrapper is given as `inner`: the wrappers after it, and then the cache."""

    def __init__(self, function: Function, wrappers: Sequence[Wrapper] = ()) -> None:
        self._function = function
        self._wrappers = wrappers

    def get(self, requests: Sequence[Request]) -> Steps[list[Result]]:
        if self._wrappers:
            return (yield from self._wrappers[0].lookup(requests, Lookup(self._function, self._wrappers[1:])))
        return (yield from _get(_calls(self._function, requests)))

    def find(self, requests: Sequence[Request], *, local_only: bool = False) -> Steps[list[Result | None]]:
        self._function.expect()  # nobody is going to claim
        yield from find(calls := _calls(self._function, requests), local_only=local_only)
        for call in calls:
            if call.result is None and not local_only:
                call.serve_stale()
        return [call.result for call in calls]

    def load(self, requests: Sequence[Request], *, are_misses: bool = True) -> Steps[list[Result]]:
        self._function.counts.misses += len(requests) * are_misses
        return (yield from _each(_calls(self._function, requests), load.load_unkept))

    def sample(self, request: Request) -> Steps[Result | None]:
        return load.sample(Call(self._function, request, current.get()))

    def dependencies(self, request: Request, result: Result) -> Sequence[str]:
        if result.entry is not None:
            return result.entry.names()
        guard = self._function.guard
        return [request.name, *request.tags, *(() if guard is None else guard.names(request.arguments))]
