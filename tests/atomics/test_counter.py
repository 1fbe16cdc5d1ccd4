import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall import Cache, ConfigError, OutOfBounds, RequestMismatch

LEAST, MOST = -(2**63), 2**63 - 1
EDGES = [edge + step for edge in (0, 2**32, -(2**32), 2**53, 2**62, LEAST + 1, MOST - 1) for step in (-1, 0, 1)]
integers = st.sampled_from(EDGES) | st.integers(LEAST, MOST)


def test_adds_sets_and_resets(anywhere, styled):
    counter = styled(anywhere.counter("n"))
    assert [counter.get(), counter.add(), counter.add(-5), counter.get()] == [0, 1, -4, -4]
    counter.set(10)
    assert counter.add(2) == 12
    counter.reset()
    assert counter.get() == 0


def test_a_change_past_a_bound_is_refused_whole(anywhere, styled):
    stock = styled(anywhere.counter("stock", minimum=0, maximum=5))
    assert stock.add(5) == 5
    for amount in (1, -6):
        with pytest.raises(OutOfBounds) as caught:
            stock.add(amount)
        assert caught.value.value == 5
    with pytest.raises(ValueError, match="from 0 to 5"):
        stock.set(6)
    assert styled(anywhere.counter("stock", maximum=2)).add(-1) == 4


@pytest.mark.parametrize("kind", ["single", "memory"])
def test_all_64_bits_are_exact_and_overflow_is_an_error(kind, single, namespace):
    with Cache(f"{single.url}?timeout=10" if kind == "single" else "memory://", namespace=namespace) as cache:
        counter = cache.counter("n")

        @given(integers, integers)
        def check(start, amount):
            counter.set(start)
            if LEAST <= start + amount <= MOST:
                assert counter.add(amount) == start + amount
            else:
                with pytest.raises(OverflowError):
                    counter.add(amount)
                assert counter.get() == start

        check()


@pytest.mark.parametrize("amount", [1.0, "1", True, None, 2**63])
def test_only_integers_are_added(boxed, styled, amount):
    with pytest.raises((TypeError, ValueError), match="amount"):
        styled(boxed.counter("n")).add(amount)


def test_bounds_must_be_in_order(boxed):
    with pytest.raises(ConfigError, match="maximum"):
        boxed.counter("n", minimum=2, maximum=1)


def test_a_request_id_replays_its_first_outcome(anywhere, styled):
    counter = styled(anywhere.counter("n", maximum=3))
    assert [counter.add(2, "a"), counter.add(1), counter.add(2, "a")] == [2, 3, 2]
    with pytest.raises(RequestMismatch):
        counter.add(-2, "a")
    for _ in range(2):
        with pytest.raises(OutOfBounds):
            counter.add(1, "b")
        counter.set(0)
    assert counter.get() == 0


def test_the_first_write_sets_the_expiry_and_later_ones_keep_it(boxed, sandbox, styled):
    counter = styled(boxed.counter("n", ttl="1h"))
    counter.add()
    sandbox.advance("59m")
    counter.set(5)
    assert styled(boxed.counter("n")).add(1, "a") == 6
    sandbox.advance("1m")
    assert [counter.get(), counter.add(1, "a"), counter.add()] == [0, 6, 1]


def test_the_key_expires_exactly_when_it_has_no_more_use(single, on, namespace):
    cache, redis, key = on(single), single.at(""), f"seawall:{namespace}:counter{{}}:n"
    cache.counter("n").add()
    assert redis.ttl(key) == -1
    cache.counter("n").reset()
    assert 0 < redis.ttl(key) < 100
    cache.counter("n", ttl="1h").add()
    assert 3500 < redis.ttl(key) < 3602
