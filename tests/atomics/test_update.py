import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest

from seawall import Conflict, Contended, UnsupportedValue


class Opaque:
    def __init__(self, share):
        self.share = share


def test_updates_keep_exact_types_and_leave_the_default_alone(anywhere, styled):
    value, default = styled(anywhere.atomic("v")), {"prices": []}

    def append(old):
        old["prices"].append((Decimal("1.10"), {1}))
        return old

    assert value.get("absent") == "absent"
    assert value.update(append, default=default) == value.get() == {"prices": [(Decimal("1.10"), {1})]}
    assert default == {"prices": []}
    value.set(None)
    assert value.update(lambda old: [old], default=1) == [None]
    assert [value.delete(), value.delete(), value.get()] == [True, False, None]


@pytest.mark.parametrize(("meddle", "seen"), [(lambda v: v.set(1), [1, 1]), (lambda v: v.delete(), [1, 0])])
def test_any_write_in_between_makes_it_start_again(anywhere, styled, meddle, seen):
    plain, calls = anywhere.atomic("v"), []
    plain.set(1)

    def change(old):
        calls.append(old)
        if len(calls) == 1:
            meddle(plain)
        return old + 10

    assert styled(plain).update(change, default=0) == seen[1] + 10
    assert calls == seen


def test_attempts_are_bounded(anywhere, styled):
    plain, calls = anywhere.atomic("v"), []
    with pytest.raises(Contended, match="3 attempts"):
        styled(plain).update(lambda old: calls.append(plain.set("theirs")), attempts=3)
    assert (len(calls), plain.get()) == (3, "theirs")


def test_no_concurrent_update_is_lost(rig, on, styled):
    value = styled(on(rig).atomic("v"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: value.update(lambda n: n + 1, default=0, attempts=500), range(60)))
    assert sorted(results) == list(range(1, 61))


def test_the_change_may_be_async(boxed):
    async def double(old):
        await asyncio.sleep(0)
        return old * 2

    assert asyncio.run(boxed.atomic("v").aupdate(double, default=4)) == 8
    with pytest.raises(UnsupportedValue, match="awaitable"):
        boxed.atomic("v").update(double)


def test_a_failing_change_or_an_unstorable_result_writes_nothing(anywhere, styled):
    value = styled(anywhere.atomic("v"))
    value.set(1)
    with pytest.raises(ZeroDivisionError):
        value.update(lambda old: old / 0)
    with pytest.raises(UnsupportedValue, match="'v'"):
        value.update(Opaque)
    assert value.get() == 1


def test_updates_keep_the_ttl(boxed, sandbox, styled):
    value = styled(boxed.atomic("v", ttl="1h"))
    value.set(1)
    sandbox.advance("59m")
    assert value.update(lambda n: n + 1) == 2
    sandbox.advance("1m")
    assert value.get() is None


def test_a_value_that_cannot_be_read_is_a_conflict_and_stays(single, on, styled):
    ours = on(single, secret="a" * 16).atomic("v")
    ours.set(Opaque(Fraction(1, 3)))
    with pytest.raises(Conflict, match="another secret"):
        styled(on(single, secret="b" * 16).atomic("v")).update(lambda old: 1)
    assert ours.get().share == Fraction(1, 3)


def test_a_change_made_in_place_does_not_replace_the_value_with_none(anywhere, styled):
    value = styled(anywhere.atomic("v"))
    value.set({1})
    with pytest.raises(TypeError, match="return the changed set"):
        value.update(lambda items: items.add(2))
    assert value.get() == {1}
    value.set("owner")
    assert value.update(lambda owner: None) is value.get("absent") is None
