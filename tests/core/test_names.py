"""Different arguments never share a value, and one call has one name."""

import dataclasses
import enum
import functools
import inspect
import os
import subprocess
import sys
import weakref
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import freezegun
import pydantic
import pytest
from asyncpg.pgproto import pgproto
from django.utils.safestring import SafeString
from hypothesis import given
from hypothesis import strategies as st

from seawall import Cache, ConfigError, UnstableArgument
from seawall._keys.names import MAX_LENGTH
from tests.support.staging import Source, engine_of
from verify.servers.rigs import eventually


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Query:
    text: str


class Session:
    pass


LOOKALIKES = [
    *(1, "1", True, 1.0, Decimal(1), Decimal("1.0"), b"1", "31", (1,), [1], {1}, (True,), ("1",), "(1)", "[1]"),
    *(None, "", "None", b"", 0, 0.0, -0.0, False, "Bob", "bob", "bob ", Colour.RED, "red", Query("a"), Query("b")),
    *({"a": 1, "b": 2}, {"b": 2, "a": 1}, date(2020, 1, 1), "2020-01-01", UUID(int=1), str(UUID(int=1)), 10**5000),
    *(datetime(2020, 1, 1, tzinfo=UTC), datetime(2020, 1, 1, 1, tzinfo=timezone(timedelta(hours=1)))),
    *([[1]], [(1,)], [[True]], [0.0], [-0.0], [Decimal("1.0")], [Decimal("1.00")], ["1.0"], {1: 2}, {True: 2}, [1, 2]),
    *(Query(1), Query(True), timedelta(0), [Colour.RED], ["red"], frozenset({1}), frozenset({True}), [0] * 10_001),
    *(datetime(2020, 1, 1), datetime(2020, 1, 1, fold=1), datetime(2020, 1, 1, tzinfo=ZoneInfo("Europe/London"))),
    *(datetime(2020, 1, 1, tzinfo=timezone(timedelta(0), "GMT")), ((int,), (1,)), [b"1"], [bytearray(b"1")]),
    *("{tag}", "a b\r\nc", "日本語", "\udc80", "\udc81", "?", "\0", "%00", "x" * 5000, "x" * 5001),
]


def describe(value):
    return f"{type(value).__name__} {hex(value) if type(value) is int else ascii(value)}"


def test_arguments_that_look_alike_never_share_a_value(process):
    for cache in process(), process():
        echo = cache.cached("{value}", ttl="5m")(describe)
        for _ in range(3):
            assert [echo(value) for value in LOOKALIKES] == [describe(value) for value in LOOKALIKES]
    assert cache.stats().total.loads == 0


def test_an_argument_cannot_spell_out_a_shortened_name(memory):
    echo = memory.cached("{value}", ttl="5m")(describe)
    short = echo.key("x" * 5000)
    assert len(short) <= MAX_LENGTH
    assert [echo("x" * 5000), echo(short)] == [describe("x" * 5000), describe(short)]


def test_every_spelling_of_a_call_is_one_entry(memory):
    loads = []

    @memory.cached("sum:{a}:{b}", ttl="5m")
    def total(a, b=2):
        loads.append((a, b))
        return a + b

    spellings = [((1, 2), {}), ((1,), {"b": 2}), ((1,), {}), ((), {"b": 2, "a": 1})]
    for count, (args, kwargs) in enumerate(spellings, 1):
        assert total.key(*args, **kwargs) == "sum:1:2"
        total.invalidate(*args, **kwargs)
        assert [total(*a, **k) for a, k in spellings] == [3] * 4
        assert len(loads) == count


def test_every_kind_of_parameter(memory):
    @memory.cached(ttl="5m")
    def f(type, /, len=1, *rest, now=2, **extra):
        return type, len, rest, now, extra

    for _ in range(3):
        assert f(0) == (0, 1, (), 2, {})
        assert f(0, 5, 6, now=7, x=8, y=9) == f(0, 5, 6, y=9, x=8, now=7) == (0, 5, (6,), 7, {"x": 8, "y": 9})
    assert memory.stats().total.loads == 3
    with pytest.raises(TypeError, match="f\\(\\) missing 1 required"):
        f()


def test_keywords_keep_their_order_and_share_one_name(memory):
    @memory.cached(ttl="5m")
    def order_by(**columns):
        return list(columns)

    for _ in range(3):
        assert order_by(score=1, name=2) == ["score", "name"]
        assert order_by(name=2, score=1) == ["name", "score"]
    order_by.invalidate(name=2, score=1)
    assert order_by(score=1, name=2) == ["score", "name"]
    assert memory.stats().total.loads == 3


def test_fields_are_escaped_and_a_name_written_by_hand_still_reaches_them(cache):
    @cache.cached("pair:{a}:{b}", ttl="5m")
    def pair(a, b):
        return a, b

    assert (pair.key("a:b", "c"), pair.key("a", "b:c")) == ("pair:a%3Ab:c", "pair:a:b:c")
    assert [pair("a:b", "c"), pair("a", "b:c"), pair(1, 23), pair(12, 3)] == [
        ("a:b", "c"),
        ("a", "b:c"),
        (1, 23),
        (12, 3),
    ]
    for loads, name in enumerate(["pair:a%3Ab:c", "pair:a:b:c"], 5):
        cache.invalidate(name)
        pair("a:b", "c")
        assert cache.stats().total.loads == loads


def test_one_name_reaches_every_variant_also_when_it_is_long(cache):
    echo = cache.cached("echo:{value}", ttl="5m")(describe)
    for _ in range(2):
        echo.many([1, "1", "y" * 300])
        cache.invalidate("echo:1", "echo:" + "y" * 300)
    assert cache.stats().total.loads == 6


def test_a_name_is_the_same_under_any_hash_seed():
    code = """
from seawall import Cache
@Cache("memory://", namespace="n").cached(ttl=1)
def f(x): ...
print(f.key([{"a", "b", "c", ("d", 1)}, {word: 1 for word in {"e", "f", "g"}}]))"""
    runs = [subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": s}) for s in "12"]
    assert runs[0] == runs[1] != b""


def test_methods(memory):
    class Repo:
        def __init__(self, tenant):
            self.tenant = tenant

        @memory.cached("row:{self.tenant}:{id}", ttl="5m")
        def get(self, id):
            return self.tenant, id

    for tenant in "aabba":
        assert Repo(tenant).get(1) == (tenant, 1)
    repo = Repo("a")
    assert repo.get.key(1) == Repo.get.key(repo, 1) == "row:a:1"
    assert repo.get.invalidate(1)
    assert repo.get.many([1, 2]) == [("a", 1), repo.get.refresh(2)]
    assert memory.stats().total.loads == 5


def test_classes_do_not_share_the_values_of_their_methods(memory):
    class A:
        @memory.cached(ttl="5m", ignore=["self"])
        def active(self):
            return type(self).__name__

        @memory.cached(ttl="5m")
        @classmethod
        def kind(cls):
            return cls.__name__

        @memory.cached(ttl="5m")
        @staticmethod
        def twice(n):
            return 2 * n

    class B:
        @memory.cached(ttl="5m", ignore=["self"])
        def active(self):
            return "B"

    class C(A):
        pass

    for _ in range(3):
        assert [A().active(), B().active(), C().active()] == ["A", "B", "C"]
        assert [A.kind(), C.kind(), C().kind(), A().twice(2)] == ["A", "C", "C", 4]
    assert A().active.key() == A.active.key()


def test_a_cached_function_and_a_bound_method_look_like_the_plain_ones():
    cache = Cache("memory://", namespace="n")

    class Repo:
        @cache.cached(ttl=1, ignore=["self"])
        async def get(self, id: int, *, full: bool = False) -> str:
            """Docs."""

    bound = Repo().get
    assert bound == bound.__self__.get != Repo().get
    assert str(inspect.signature(bound)) == "(id: int, *, full: bool = False) -> str"
    assert inspect.iscoroutinefunction(bound) and inspect.iscoroutinefunction(Repo.get)
    assert (bound.__name__, bound.__doc__, Repo.get.__doc__) == ("get", "Docs.", "Docs.")


def test_ignored_arguments_may_be_left_out(memory):
    @memory.cached("user:{id}:{page}", ttl="5m", ignore=["session"])
    def user(session, id, page=1):
        return id

    assert user.key(5) == user.key(Session(), 5) == user.key(id=5) == user.key(session=None, id=5) == "user:5:1"
    with pytest.raises(TypeError, match="Use keywords"):
        user.key(5, 2)
    for _ in range(2):
        user(Session(), 5, 2)
        user.invalidate(5, 2)
    assert memory.stats().total.loads == 2


@pytest.mark.parametrize("argument", [Session(), [Session()], {"db": Session()}, lambda: 1])
def test_an_argument_with_no_stable_text_is_named_in_the_error(memory, argument):
    @memory.cached(ttl="5m")
    def user(session, id): ...

    with pytest.raises(UnstableArgument, match=r"'session' of .*user\(\).*ignore=\['session'\]"):
        user(argument, 1)


def test_an_argument_that_is_endless_is_refused(memory):
    echo = memory.cached("{value}", ttl="5m")(describe)
    loop, doubled = [], []
    loop.append(loop)
    for _ in range(30):
        doubled = [doubled, doubled]
    for value in loop, doubled:
        with pytest.raises(UnstableArgument, match="nested more than"):
            echo(value)


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("p:{a}", {}, r"leaves out 'b'.*ignore=\['b'\]"),
        ("p:{a}:{c}", {}, "uses {c}, but the parameters"),
        ("p:{a}{b}", {}, "Put punctuation"),
        ("p:{a}:{b", {}, "malformed"),
        ("p:{a}:{}", {}, "must be a parameter"),
        ("p:{a}:{b:05d}", {}, "no index or format"),
        ("p:{a}:{b.class}", {}, "must be a parameter"),
        ("", {}, "A template is text"),
        ("p:{a}:{b}", {"ignore": ["b"]}, "both in the key and in ignore"),
        (None, {"ignore": ["c"]}, "ignore names 'c'"),
        (None, {"ignore": "b"}, r"Write ignore=\['b'\]"),
        (None, {"tags": "abc"}, r"Write tags=\['abc'\]"),
        (None, {"tags": ["t:{c}"]}, "uses {c}"),
        (None, {"ignore": ["b"], "background": True}, "cannot have both"),
        (None, {"stale_tll": 5}, "Did you mean 'stale_ttl'"),
        (None, {"jitter": 1}, "jitter"),
        (None, {"max_concurrent_loads": 0}, "above 0"),
    ],
)
def test_a_bad_template_or_option_fails_at_decoration(memory, key, options, message):
    with pytest.raises(ConfigError, match=message):
        memory.cached(key, ttl="5m", **options)(lambda a, b: 1) if key is not None else memory.cached(ttl=1, **options)(
            pair
        )


def pair(a, b):
    return a, b


def test_a_bare_self_is_refused(memory):
    with pytest.raises(ConfigError, match=r"self\.tenant"):

        class Repo:
            @memory.cached(ttl="5m")
            def get(self, id): ...


def test_classes_from_one_factory_never_share_values(memory):
    class Repo:
        @memory.cached(ttl="5m")
        @classmethod
        def source(cls):
            return cls.table

    @memory.cached(ttl="5m")
    def source(repo):
        return repo.table

    repos = [type("Made", (Repo,), {"table": table}) for table in ("users", "orders")]
    assert [repo.source() for repo in repos] == [source(repo) for repo in repos] == ["users", "orders"]


def test_two_functions_cannot_have_one_template(memory):
    def make(table):
        @memory.cached(ttl="5m")
        def count():
            return table

    make("users")
    with pytest.raises(ConfigError, match="already belongs to another"):
        make("orders")
    for _ in range(2):  # as when a module is run again
        memory.cached("p:{a}:{b}", ttl="5m")(pair)
    with pytest.raises(ConfigError, match=r"already belongs to .*pair"):
        memory.cached("p:{a}:{b}", ttl="5m")(lambda a, b: 1)


def test_two_wrappers_of_one_function_cannot_have_one_template(memory):
    def scaled(factor, function):
        return functools.wraps(function)(lambda a, b: function(a, b) * factor)

    memory.cached(ttl="5m")(scaled(2, pair))
    with pytest.raises(ConfigError, match="already belongs to another"):
        memory.cached(ttl="5m")(scaled(3, pair))


def test_a_decorated_function_survives_a_reload(memory):
    module = {"__name__": "reloaded", "memory": memory, "functools": functools}
    for _ in range(2):
        exec("@memory.cached(ttl=60)\n@functools.cache\ndef count(): ...", module)


atoms = (
    st.none()
    | st.booleans()
    | st.integers(-2, 2)
    | st.sampled_from([0.0, -0.0, 1.0])
    | st.text("1:%3A',() ", max_size=4)
)
arguments = st.recursive(
    atoms, lambda inner: st.lists(inner, max_size=2) | st.lists(inner, max_size=2).map(tuple), max_leaves=3
)


@given(st.lists(st.tuples(arguments, arguments), max_size=30), st.sampled_from(["{a}:{b}", "{a}-x-{b}", "%{a} {b}%"]))
def test_any_two_calls_get_their_own_values(calls, template):
    with Cache("memory://", namespace="n") as cache:
        cached = cache.cached(template, ttl="5m")(lambda a, b: repr((a, b)))
        assert [cached(*call) for call in calls * 3] == [repr(call) for call in calls * 3]
        assert cache.stats().total.loads == len(set(map(repr, calls)))


@given(st.text(st.characters(codec=None), max_size=400), st.text(st.characters(codec=None), max_size=400))
def test_any_text_gives_a_bounded_name_that_invalidates_it(a, b):
    with Cache("memory://", namespace="n") as cache:
        cached = cache.cached("{a}:{b}", ttl="5m")(pair)
        assert len(cached.key(a, b).encode().decode()) <= MAX_LENGTH
        for loads, name in enumerate([cached.key(a, b), f"{a}:{b}", "other"], 1):
            assert cached(a, b) == (a, b)
            assert cache.stats().total.loads == loads
            cache.invalidate(name)


def test_a_bound_method_can_be_held_weakly():
    cache = Cache("memory://", namespace="n")

    class Repo:
        @cache.cached(ttl=1, ignore=["self"])
        def get(self, id):
            return id

    repo = Repo()
    assert weakref.WeakMethod(repo.get)() == repo.get


def test_annotations_may_name_what_is_not_defined_yet():
    later = "Later" if sys.version_info >= (3, 14) else "'Later'"
    code = f"""
class Repo:
    @cache.cached(ttl=1, ignore=["self"])
    def get(self, id: {later}) -> {later}: ...

    @get.batch
    def get_all(self, ids: {later}) -> {later}:
        return dict.fromkeys(ids, "row")
"""
    exec(code, scope := {"cache": Cache("memory://", namespace="n"), "__name__": "later"})
    assert scope["Repo"]().get.many([1]) == ["row"]


@pytest.mark.parametrize(
    ("plain", "handed_out"), [(UUID(int=7), pgproto.UUID(str(UUID(int=7)))), ("a:b", SafeString("a:b"))]
)
def test_an_id_as_a_library_hands_it_out_has_the_name_of_the_plain_one(memory, plain, handed_out):
    kind = memory.cached("kind:{id}:{page}", ttl="5m")(lambda id, page=1: type(id).__module__)
    assert kind(handed_out) != kind(plain) and kind.key(handed_out) == kind.key(plain)


def test_a_blocking_loader_that_changes_its_own_argument_is_cached_under_the_one_it_was_given():
    memory = Cache("memory://", namespace="n")

    @memory.cached(ttl="5m")
    def least(ids):
        ids.sort()
        return ids[0]

    assert [least([2, 1]), least([2, 1])] == [1, 1] and memory.stats().total.loads == 1


@pytest.mark.parametrize("key", ["page:{query}", "page:{query.page}"])
def test_a_background_refresh_is_not_misled_by_an_argument_that_its_caller_changes(seawall_sandbox, memory, key):
    make = dataclasses.make_dataclass("Query", ["page"]) if key == "page:{query}" else SimpleNamespace
    source = Source()

    @memory.cached(key, ttl=10, stale_ttl="1h", background=True)
    def page(query):
        source.read("any")
        return query.page

    query = make(page=1)
    assert page(query) == 1
    seawall_sandbox.advance(11)
    hold = source.hold_next()
    assert page(query) == 1
    hold.reached()
    query.page = 2
    hold.release()
    eventually(lambda: not engine_of(memory).flights.in_background)
    assert page(make(page=1)) == 1


def test_dates_work_in_a_test_that_freezes_time(memory):
    now = memory.cached("now:{day}", ttl="5m")(lambda day: (day, datetime.now(UTC)))
    with freezegun.freeze_time("2030-01-02"):
        assert now(date.today()) == now(date.today()) == (date.today(), datetime.now(UTC))
        assert now.key(date.today()) == "now:2030-01-02" and memory.stats().total.loads == 1


@dataclasses.dataclass(frozen=True)
class Search:
    text: str

    @functools.cached_property
    def words(self):
        return self.text.split()


class Filters(pydantic.BaseModel):
    status: str
    page: int = 1


def used(search):
    assert search.words
    return search


@pytest.mark.parametrize(
    "equal",
    [
        (5, 5.0, Decimal("5.00")),
        (Decimal("9.9"), Decimal("9.90")),
        (0.0, -0.0),
        (datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))),
        ([1.0, Decimal("0.50")], [1, Decimal("0.5")]),
        (Counter("ab"), Counter("ba"), {"a": 1, "b": 1}),
        (Search("a b"), used(Search("a b"))),
        (Filters(status="open"), Filters(status="open", page=1)),
    ],
    ids=lambda equal: type(equal[0]).__name__,
)
def test_an_invalidation_reaches_the_calls_with_equal_arguments(process, source, equal):
    writer, reader = (
        cache.cached("row:{id}", ttl="5m", tags=["tag:{id}"])(lambda id: source.read(1))
        for cache in (process(), process())
    )
    for version, argument in enumerate(equal):
        [reader(each) for each in equal]
        source.rows[1] = version
        assert writer.invalidate(argument)
        assert [reader(each) for each in equal] == [version] * len(equal)


def test_a_tag_reaches_the_calls_with_equal_arguments(memory, source):
    row = memory.cached("row:{id}", ttl="5m", tags=["tag:{id}"])(lambda id: source.read(id))
    assert row(1.0) == "v1"
    source.rows[1] = "v2"
    assert memory.invalidate("tag:1") and row(1.0) == "v2"


def test_a_loader_may_read_a_cached_property_of_its_argument(memory):
    count, search = memory.cached("count:{search}", ttl="5m")(lambda search: len(search.words)), Search("a b")
    assert [count(search), count(search), count(Search("a b"))] == [2] * 3 and memory.stats().total.loads == 1
