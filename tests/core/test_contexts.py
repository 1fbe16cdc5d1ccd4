"""`vary`: context that is part of every key."""

import threading
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

from seawall import Cache, ConfigError, UnstableArgument
from verify.servers.rigs import eventually

tenant = ContextVar("tenant")
language = ContextVar("language", default="en")
VARY = {"tenant": tenant.get, "language": language.get}


@contextmanager
def within(value, variable=tenant):
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def ask(function, *tenants):
    answers = []
    for each in tenants:
        with within(each):
            answers.append(function())
    return answers


@pytest.mark.parametrize("options", [{}, {"local_memory": 0}, {"local_memory": 0, "host_memory": "1MB"}], ids=str)
def test_each_context_has_its_own_value_and_an_invalidation_reaches_all(process, options):
    rows, loads = {"a": "a1", "b": "b1", 1: "int", "1": "text", (1,): "tuple"}, []

    def title(id):
        loads.append(tenant.get())
        return rows[tenant.get()]

    one, other = (process(vary=VARY, **options).cached("title:{id}", ttl=60)(title) for _ in range(2))
    tenants = ["a", "b", 1, "1", True, (1,)]
    for function in one, one, one, other, other, other:
        assert ask(lambda f=function: f(1), *tenants) == [rows[each] for each in tenants]
        assert ask(lambda f=function: f.many([1]), "a", "b") == [["a1"], ["b1"]]
    assert loads == tenants
    rows.update(a="a2", b="b2")
    assert one.key(1) == "title:1"
    assert one.invalidate(1)  # with no tenant set
    assert ask(lambda: other(1), "a", "b") == ["a2", "b2"]


def test_get_or_load_varies(styled):
    cache = styled(Cache("memory://", namespace="n", vary=VARY))
    for options in {}, {"version": 2}, {"tags": ["t"]}:
        for _ in range(3):
            assert ask(lambda o=options: cache.get_or_load("k", tenant.get, ttl=60, **o), "a", "b") == ["a", "b"]
    assert cache.stats().total.loads == 6
    cache.invalidate("k")
    assert ask(lambda: cache.get_or_load("k", lambda: "new", ttl=60), "a", "b") == ["new", "new"]


def test_many_tenants_do_not_crowd_each_other_out(own_rig, connect):
    cache = connect(own_rig, vary=VARY, local_memory=0)
    name = cache.cached("name", ttl=60)(lambda: tenant.get())
    for _ in range(2):
        assert ask(name, *range(300)) == list(range(300))
    assert cache.stats().total.loads == 300


def test_a_function_picks_its_contexts(styled):
    cache = styled(Cache("memory://", namespace="n", vary=VARY))
    greeting = cache.cached("greeting", ttl=60, vary=["language"])(lambda: language.get())
    constant = cache.cached("constant", ttl=60, vary=[])(lambda: 1)
    assert ask(greeting, "a", "b") == ["en", "en"]
    with within("fr", language):
        assert (greeting(), constant()) == ("fr", 1)
    assert constant() == 1
    assert cache.stats().total.loads == 3


def test_a_value_that_is_built_on_a_context_which_its_key_lacks_is_not_kept(styled, caplog):
    cache = styled(Cache("memory://", namespace="n", vary=VARY))
    inner = cache.cached("inner", ttl=60)(lambda: tenant.get())
    outer = cache.cached("outer", ttl=60, vary=["language"])(lambda: inner())
    assert ask(outer, "a", "b", "a") == ["a", "b", "a"]
    assert caplog.text.count("Add 'tenant' to its own vary=") == 1


def test_a_loader_may_set_a_context_that_its_key_lacks(styled):
    cache = styled(Cache("memory://", namespace="n", vary=VARY))
    inner = cache.cached("inner", ttl=60)(lambda: tenant.get())
    report = cache.cached("report", ttl=60, vary=["language"])(lambda: ask(inner, "a", "b"))
    assert report() == report() == ["a", "b"]
    assert cache.stats().functions["report"].loads == 1


@pytest.mark.parametrize("kept_by", ["variable", "thread"])
def test_a_background_refresh_never_loads_in_another_context(kept_by):
    local, loads = threading.local(), []
    local.tenant = "a"
    current = (lambda: tenant.get(None)) if kept_by == "variable" else lambda: getattr(local, "tenant", None)
    cache = Cache("memory://", namespace="n", vary={"tenant": current})

    @cache.cached("k", ttl="1ms", stale_ttl=60, background=True)
    def name():
        loads.append((current(), threading.current_thread() is threading.main_thread()))
        return current()

    with within("a"):
        eventually(lambda: name() == "a" and len(loads) > 1)
    assert loads[:2] == [("a", True), ("a", kept_by == "thread")]


@pytest.mark.parametrize(
    ("vary", "message"),
    [(["tenant"], "maps a name"), ({"tenant": tenant}, r"Write its \.get"), ({"tenant": "a"}, "plain def")],
)
def test_a_wrong_vary_is_refused(vary, message):
    with pytest.raises(ConfigError, match=message):
        Cache("memory://", namespace="n", vary=vary)


def test_an_unknown_or_unstable_context_is_named():
    cache = Cache("memory://", namespace="n", vary={"user": object})
    with pytest.raises(ConfigError, match="contexts of this cache are: user"):
        cache.cached(ttl=60, vary=["tenant"])
    with pytest.raises(UnstableArgument, match=r"vary\['user'\] gave a object"):
        cache.get_or_load("k", int, ttl=60)


@pytest.mark.parametrize("shared_by", [[], ["language", "tenant"]], ids=["apart", "shared"])
def test_a_guard_rejects_only_in_contexts_that_share_its_ids(shared_by, caplog):
    with Cache("memory://", namespace="n", vary=VARY) as cache, within("a"):
        known = cache.bloom("row:{id}", source=lambda: [1], capacity=100, shared_by=shared_by)
        row = cache.cached("row:{id}", ttl=60, guard=known)(lambda id: "found")
        assert known.wait_ready()
        assert row(2) == (None if shared_by else "found")
        assert ("shared_by=['language', 'tenant']" in caplog.text) == (not shared_by)


def test_explain_shows_a_names_copies_in_every_context():
    with Cache("memory://", namespace="n", vary=VARY) as cache:
        ask(cache.cached("title", ttl=60)(lambda: 1), "a", "b")
        assert len(cache.explain("title").copies) == 2
