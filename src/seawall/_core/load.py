"""The way of a call that has the right to load: call the source, then keep the value if it is still good.

1. `call_source` runs the loader, alone or in a batch, within the load limit.
2. `_verify` gives the value the stamps of all that it turned out to depend on, and asks the directory about those.
3. `_fill` stores it in Redis, and `keep_locally` in this process, unless one of its names was invalidated meanwhile.
4. `check_for_waiters` finds out whether callers that arrived during the load may have it.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from seawall._base.interruptions import raise_if_interruption
from seawall._base.log import log
from seawall._base.steps import Run, Steps
from seawall._codec.entry import UNSTAMPED, Entry
from seawall._codec.kinds import NotKept
from seawall._codec.packing import TooBig
from seawall._codec.values import NONE
from seawall._core import batches
from seawall._core.batches import NoTurn
from seawall._core.calls import ABSENT, Call
from seawall._core.engine import Engine
from seawall._core.events import LoadEnded, LoadStarted
from seawall._core.flights import Flight
from seawall._core.ledger import Moment
from seawall._core.limits import LoadLimit
from seawall._core.load_context import LoadContext
from seawall._core.policy import NO_FALLBACK, is_far_from_due, refresh_time
from seawall._core.ports import CLAIM_KEPT, FILL_LEASE, HOLD, Claim, Hold
from seawall._core.requests import Result, Source
from seawall._core.scope import Scope, untracked
from seawall._core.stale import StaleEntry
from seawall._keys.names import hidden_twins
from seawall._tiers.local_entry import LocalEntry
from seawall.errors import Overloaded, RedisError, Refused, UnsupportedValue

MAX_DEPENDENCIES = 10_000


def load_and_fill(call: Call, flight: Flight, claim: Claim) -> Steps[None]:
    if claim.lease is not None:
        call.engine.flights.hold_lease(flight, claim.lease)
    refresh_before = 0.0 if call.outer is None else call.outer.refresh_before
    if call.stale is None:
        call.function.counts.misses += call.request.is_a_call
    elif call.stale.overdue < 0:
        # A little more, since an expiry that has passed through Redis's clock is not exact.
        refresh_before = call.stale.entry.expires + min(0.05, call.stale.entry.ttl / 10)
    load = LoadContext(call.function, call.request, call.running, (call.request.key,), refresh_before, (flight.lent,))
    flight.begin_load(load)
    born = load.born
    try:
        value = yield from call_source(call, load)
        yield from _keep(call, flight, claim, load, born, value)
    except NoTurn:
        flight.begin_load(None)
        yield from give_up(call, or_raise=True)
    except Exception as error:
        raise_if_interruption(error)
        flight.fail(error)
        if load.is_shared:
            yield from check_for_waiters(call, flight)
        yield from serve_stale_or_raise(call, error, load)
    else:
        if flight.entry is not None:
            yield from check_for_waiters(call, flight)
        # The values of one batch may have parts in common, and go to different callers.
        if call.batches is not None and flight.entry is not None and (own := call.decode(flight.entry)) is not ABSENT:
            value = own
        answer_from(flight, call, value, "load")


def call_source(call: Call, load: LoadContext) -> Steps[Any]:
    """The value from the source, alone or in a batch. Raises `NoTurn`, and whatever the loader raises."""
    try:
        if call.batches is not None and call.request.spec.batch is not None:
            return (yield from batches.load(call, load, _run_loader))
        return (yield from _run_loader(call, load, call.request.arguments))
    except BaseException:
        load.end()
        if call.permit is not None:
            call.permit.release()
        if call.close_batch is not None:
            call.close_batch()
        raise
    finally:
        load.end()


def _run_loader(call: Call, load: LoadContext, arguments: tuple[Any, ...]) -> Steps[Any]:
    engine, request, function, counts = call.engine, call.request, call.function, call.function.counts
    if load.parent is not None:
        load.parent.caller.note_callee(function)
    if call.is_limited and (limit := function.limit or (function.adaptive_limit if _is_exposed(call) else None)):
        yield from _take_turn(call, load, limit)
    load.start(has_permit=call.permit is not None)
    if request.spec.vary.left_out:
        with untracked():  # they are read only to be compared, and are no input of an outer load
            load.note_unvaried()
    loader, started, failure = load.loader, load.started, None
    if LoadStarted in engine.listeners.wanted:
        loader = functools.partial(_announce_and_run, engine, load, loader)
    try:
        counts.loads += 1 if load.items is None else len(load.items)
        _check_arguments(call, load)
        scope = Scope(load, True, () if call.scope is None else call.scope.bypasses)
        value = yield Run(loader, arguments, scope)
        for callback in load.result_callbacks:
            yield Run(callback, (value,), scope)
        # A caller that blocks cannot have changed them. Its loader may have, as in `ids.sort()`, which does no harm.
        if request.in_background or not request.blocking:
            _check_arguments(call, load)
        return value
    except BaseException as error:
        counts.load_errors += isinstance(failure := error, Exception)
        raise
    finally:
        load.end()
        counts.load_seconds += load.ended - started
        function.load_log.note_time(request, load.ended - started)
        # Other errors say nothing of a load's time, and nor does a load that the limit is not for.
        if request.is_limited and (failure is None or isinstance(failure, TimeoutError)):
            function.adaptive_limit.observe(load.ended - started, load.ended, was_limited=call.permit is not None)
        if call.permit is not None:
            call.permit.release()
        if LoadEnded in engine.listeners.wanted:
            engine.listeners.emit(LoadEnded(load, load.ended - started, failure))
        failure = None  # or the traceback and this frame would keep each other alive


def _is_exposed(call: Call) -> bool:
    """Whether the source has to take calls that the cache would normally spare it."""
    engine = call.engine
    return (
        call.offline or call.gave_way > 1 or engine.now() < engine.reader.cold_until or engine.backend.is_recovering()
    )


def _take_turn(call: Call, load: LoadContext, limit: LoadLimit) -> Steps[None]:
    """Raises `NoTurn`. Where a function's loads may wait for each other, a permit's holder lends it."""
    permit = call.permit = limit.permit()
    if call.flight is not None:
        call.flight.queue_with(permit)
    if not (
        yield from permit.acquire(
            0.0 if call.stale is not None else call.deadline,
            call.engine.now,
            blocking=call.request.blocking,
            is_needed=lambda: load.may_lend_permit() and call.function.is_recursive(),
            lent=load.lent,
        )
    ):
        raise NoTurn


def _announce_and_run(engine: Engine, load: LoadContext, loader: Callable[..., Any], *arguments: Any) -> Any:
    if not engine.listeners.emit(LoadStarted(load, arguments)):
        load.do_not_share()  # the listener may have had a dependency to add
    return loader(*load.substituted(arguments))


def _check_arguments(call: Call, load: LoadContext) -> None:
    if call.request.has_drifted():
        load.do_not_share(
            "Its context or an argument was changed during the call. "
            "Give each call its own object, and let the loader change only a copy."
        )


def _keep(call: Call, flight: Flight, claim: Claim, load: LoadContext, born: Moment, value: Any) -> Steps[None]:
    """Give the flight an entry if waiters may have the value, and store that if later callers may too."""
    engine, request, policy = call.engine, call.request, call.request.spec.policy
    if load.unproven:
        yield from load.run_proofs(is_worth_it=load.is_stored and not call.offline)
    payload = _encode(call, load, value)
    if payload is None or not (ttl := policy.ttl_of(value)):
        engine.flights.mark_pass(request.key)
    else:
        engine.flights.unmark(request.key)
        for wrapper in reversed(call.function.wrappers):
            ttl = wrapper.ttl(request, payload, ttl)
        load.cap(load.ended + ttl, provisional=False)
        stale_ttl = policy.stale_ttl_of(value)
        hold, held_until = yield from _verify(call, flight, claim, load, born, load.expires + stale_ttl)
        times = (
            load.expires,
            load.expires - load.ended,
            0.0 if load.provisional else stale_ttl,
            load.ended - load.started,
        )
        position = load.born.position if hold is None or not held_until else max(hold.position, load.born.position)
        entry = Entry(request.name, *times, load.provisional, claim.stamp, dict(load.needs), payload, position)
        if load.is_stored and not call.offline:
            call.function.load_log.note_value(request.key, entry, value)
        now, verified = engine.now(), min(load.ended, load.verified)
        flight.succeed(entry, verified, kept=False)
        # It has read nothing from before its lease, and nothing without a check.
        flight.note_fit_for_peers(load.is_stored and load.born is born and load.verified == math.inf)
        if (
            load.is_stored
            and may_fill(flight, hold)
            and now < entry.expires + entry.stale_ttl
            and (yield from _fill(call, flight, claim, entry))
        ):
            due = refresh_time_of(engine, entry, now)
            if not engine.reader.holds or keep_locally(call, entry, load.born, due, verified, held_until, in_host=True):
                flight.succeed(entry, verified, kept=hold is not None)
    call.function.counts.refused_fills += not flight.kept and not flight.is_cut_off


def may_fill(flight: Flight, hold: Hold | None) -> bool:
    """Neither the directory nor the ledger knows of a change. With no hold, the value serves only during the outage."""
    assert flight.load is not None
    return (hold is None or hold.is_clear(flight.names(), flight.load.born.position)) and not flight.is_outdated()


def is_claim_overtaken(flight: Flight, claim: Claim, stamped: Sequence[str]) -> bool:
    """Whether an invalidation may have deleted these stamps of the claim, or ended its hold, before the load began.

    The value is none the worse for that. But nobody would tell us of the next invalidation, and a deleted stamp that we
    cached would vouch for old entries.
    """
    sent = flight.born
    return claim.hold is not None and (
        not claim.hold.is_clear(stamped, sent.position) or sent.changed((flight.request.name, *stamped))
    )


def _encode(call: Call, load: LoadContext, value: Any) -> bytes | None:
    """None for a value that goes to its own caller alone."""
    engine, request, policy = call.engine, call.request, call.request.spec.policy
    if not load.is_shared or (policy.store_if is not None and not policy.store_if(value)):
        return None
    load.depend_on_valid(policy.tags_of(value))
    if engine.hiding:
        load.depend_on_valid(hidden_twins(engine.hiding, load.dependencies))
    try:
        payload = engine.codec.encode(value, request.key)
        if len(load.needs) + len(load.dependencies) > MAX_DEPENDENCIES and len(set(load.names())) > MAX_DEPENDENCIES:
            raise TooBig(f"it depends on more than {MAX_DEPENDENCIES:,} names")
    except NotKept as reason:
        load.do_not_store(str(reason))
        return None
    except TooBig as reason:
        load.do_not_store(f"It is past a limit: {reason}. Cache it in smaller parts.")
        return None
    except UnsupportedValue as error:
        raise UnsupportedValue(f"The value of {request.name!r} cannot be cached: {error}") from error.__cause__
    return payload


def _verify(
    call: Call, flight: Flight, claim: Claim, load: LoadContext, born: Moment, end: float
) -> Steps[tuple[Hold | None, float]]:
    """Give the load the stamps of all that it depends on, which Redis is to keep until `end`.

    Returns the directory's word on its names, if that could be had, and until when all of them are held.

    The claim's stamps need no more proof: any later invalidation deletes them. One taken after the load may be younger
    than an invalidation that the load missed, and only the directory can show that. So it is asked again if the load
    has met new names, or has read something from before the moment `born`, at which it began, or if an invalidation
    has overtaken the claim.
    """
    engine, tags, hold = call.engine, call.request.tags, claim.hold
    lag_ends, is_overtaken = 0.0 if hold is None else hold.lag_ends, is_claim_overtaken(flight, claim, tags)
    if hold is not None and not is_overtaken:
        load.add_stamps(hold.stamps.items())
    name = call.request.name
    # A loader that held the interpreter could not renew its lease, so the name's own stamp may have expired.
    is_lost = claim.hold is not None and engine.now() > flight.born.time + CLAIM_KEPT - FILL_LEASE
    unstamped = [*[name] * is_lost, *load.dependencies, *(tags if is_overtaken or end > claim.kept_until else ())]
    is_whole = len(load.needs) == len(hold.stamps) if hold is not None else False  # it inherited no other name
    is_held = hold is not None and (is_whole or engine.host is None) and engine.now() < born.time + HOLD / 2
    if unstamped or load.born is not born or not is_held:
        hold, is_whole, asked = None, True, Moment(engine.ledger)
        while not call.cut_off and hold is None:
            stamped = () if call.offline else unstamped
            try:
                hold = yield from engine.holds.ask(flight.names(), load.born.position, stamped, end - asked.time)
            except RedisError as error:
                call.fail(error)
                if not stamped:  # otherwise a shard may have refused a stamp, while the directory is well
                    break
        if hold is None:
            flight.note_cut_off()
        else:
            if is_lost and name in hold.stamps:
                claim.stamp = hold.stamps.pop(name)
            load.add_stamps(hold.stamps.items())
            lag_ends = max(lag_ends, hold.lag_ends)
            if may_fill(flight, hold):
                flight.note_check(asked)
    if call.offline:
        load.add_stamps((name, UNSTAMPED) for name in (*load.dependencies, *tags))
        if engine.settings.replica_lag:
            lag_ends = load.started + engine.settings.replica_lag  # the marks are in Redis, so assume one
    if load.started < lag_ends < end:
        load.cap(lag_ends, provisional=True)
    return hold, hold.until if hold is not None and is_whole else 0.0


def check_for_waiters(call: Call, flight: Flight) -> Steps[None]:
    """A caller that arrived after the load began may take its outcome only if nothing was invalidated in between."""
    if flight.last_arrival is None or flight.is_good_for(flight.last_arrival) or flight.is_cut_off:
        return
    asked = Moment(call.engine.ledger)
    try:
        if call.cut_off:
            flight.note_cut_off()
        elif not (yield from call.engine.holds.have_changed(flight.names(), (flight.load or flight).born)):
            flight.note_check(asked)
    except RedisError as error:
        call.fail(error)
        flight.note_cut_off()


def _fill(call: Call, flight: Flight, claim: Claim, entry: Entry) -> Steps[bool]:
    """False if the name's stamp may no longer stand. A value that Redis cannot take is still good for this process."""
    engine = call.engine
    if call.offline or UNSTAMPED in entry.needs.values():
        return not is_claim_overtaken(flight, claim, (entry.name,))
    data = entry.pack(engine.reader.clock_offset, call.function.name)
    keep = entry.expires + entry.stale_ttl - engine.now()
    try:
        stored = yield from engine.backend.fill(call.request, entry.stamp, data, keep)
    except RedisError as error:
        call.fail(error)
        if not isinstance(error, Refused):
            flight.note_answered()  # the lease will lapse, and this call has waited enough
        return not is_claim_overtaken(flight, claim, (entry.name,))
    if stored:
        flight.note_answered()
    return stored


def keep_locally(
    call: Call, entry: Entry, born: Moment, due: float, verified: float, held_until: float, *, in_host: bool
) -> bool:
    """Put an entry in the local tier, and in the host tier if asked to, unless we were told of a change since `born`.

    The check and the insert are one step, so no notice can fall between them. An entry that is not held yet waits.
    """
    engine, reader, key = call.engine, call.engine.reader, call.request.key
    # Junk ids must not push real values out of the host tier.
    host = engine.host if in_host and held_until and not call.offline and entry.payload != NONE else None
    data = b"" if host is None else entry.pack(reader.clock_offset)
    kept = LocalEntry(call.function.index, key, entry, due, verified, max(born.position, entry.position), reader.gate)
    with engine.lock:
        if born.changed(entry.names()):
            return False
        epoch, position = reader.epoch, reader.inbox
        if held_until:
            engine.local.set_held(kept, held_until, kept.position)
            if in_host:
                engine.stamps.remember(entry.needs.items(), held_until, born.time)
        else:
            engine.holds.hold_later(key)
        engine.local.put(kept)
    if host is not None:
        host.put(key, data, epoch, position, held_until)
    return True


def refresh_time_of(engine: Engine, entry: Entry, now: float) -> float:
    # A provisional value would be replaced by one that expires at the same time.
    # Nor is a random draw worth its time for an entry that is far from due and that we will not hold.
    if entry.provisional or (not engine.local.capacity and is_far_from_due(entry.expires - now, entry.load_seconds)):
        return entry.expires
    return refresh_time(entry.expires, entry.ttl, entry.load_seconds)


def answer_from(flight: Flight, call: Call, value: Any, source: Source) -> None:
    if flight.entry is not None and flight.kept:
        call.answer(value, source, flight.entry, flight.verified)
        return
    call.answer_unkept(value, source)
    if flight.entry is None:
        call.keep_outer_private()
    # The outer load now fails the same checks, and its waiters are judged by the same dates.
    call.pass_to_outer(flight.load)
    if call.outer is not None and flight.began is not None:
        # The other process may have read a value that was marked before the outer load began. No check would show it.
        call.outer.do_not_share()


def serve_stale_or_raise(call: Call, error: Exception, load: LoadContext) -> Steps[None]:
    """The load failed: serve the value that it was to replace, if there is one."""
    engine, request = call.engine, call.request
    if not (yield from serve_spare(call, call.spare, error)):
        call.pass_to_outer(load)
        raise error
    engine.flights.delay_refresh(request.key)


def serve_spare(call: Call, spare: StaleEntry | None, error: Exception) -> Steps[bool]:
    """Serve the old value in place of this error, if the request allows that."""
    engine, request = call.engine, call.request
    if spare is None or not request.stale_policy.serves_after(spare, error):
        return False
    # The load took time, and an invalidation confirmed meanwhile must not be answered with the old value.
    try:
        if not call.cut_off:
            yield from engine.reader.catch_up()
            if (yield from engine.holds.have_changed(spare.entry.names(), spare.found)):
                return False
    except RedisError as failure:
        call.trusted = False
        call.fail(failure)
    if (is_served := call.serve_stale(spare)) and engine.is_due(call.function, 60):  # a source fails for every key
        log.warning("The refresh of %r failed, so its old value is served: %r", request.name, error)
    return is_served


def give_up(call: Call, *, or_raise: bool = False) -> Steps[bool]:
    """The call may wait no longer. Answer it with the old value or the fallback, if there is one."""
    if call.serve_stale() or (yield from serve_spare(call, call.spare, TimeoutError("it takes too long"))):
        return True
    if or_raise and call.engine.now() < call.deadline:
        return False  # it had an old value and did not queue, but that value has gone since
    request, policy = call.request, call.request.spec.policy
    if policy.fallback is NO_FALLBACK and not or_raise:
        return False
    call.function.counts.timeouts += 1
    call.keep_outer_private()
    if policy.fallback is NO_FALLBACK:
        raise Overloaded(
            f"{request.name!r} waited {policy.timeout:g} s for its turn to load. Give it a fallback=, or raise "
            "timeout= or max_concurrent_loads=."
        ) from None
    if callable(policy.fallback):
        value = yield Run(request.spec.apply, (policy.fallback, *request.arguments))
    else:
        value = copy.deepcopy(policy.fallback)
    call.answer_unkept(value, "fallback")
    return True


def bypass(call: Call) -> Steps[None]:
    """Ask the source and keep nothing. It may show uncommitted data, so an outer load is not kept either."""
    call.keep_outer_private()
    call.deadline, call.is_limited = math.inf, False
    load = LoadContext(call.function, call.request, call.running)
    call.answer_unkept((yield from call_source(call, load)), "load")


def load_unkept(call: Call) -> Steps[None]:
    """Ask the source within the load limit. An outer load gets the tags and the life that the value would have had."""
    policy = call.request.spec.policy
    call.deadline = call.engine.now() + policy.timeout
    while call.result is None:
        load = LoadContext(call.function, call.request, call.running)
        try:
            value = yield from call_source(call, load)
        except NoTurn:
            if not (yield from give_up(call, or_raise=True)):
                call.batches = None  # it was the leader of its batch that ran out of time
            continue
        finally:
            call.pass_to_outer(load)
        call.answer_unkept(value, "load")
        if call.outer is not None and policy.store_if is not None and not policy.store_if(value):
            call.keep_outer_private()
        elif call.outer is not None:
            call.outer.depend_on_valid(policy.tags_of(value))
            call.outer.expire_within(policy.ttl_of(value))


def sample(call: Call) -> Steps[Result | None]:
    """A load that no caller needs. It waits neither for a batch nor for its turn, and its failure is nobody's."""
    call.batches = None
    try:
        return Result((yield from call_source(call, LoadContext(call.function, call.request, call.running))), "load")
    except Exception as error:
        raise_if_interruption(error)
        return None
