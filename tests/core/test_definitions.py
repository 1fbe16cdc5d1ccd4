"""A function or class that has changed is not served the values of its former self."""

import importlib
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from typing import Generic, TypeVar

import pydantic
import pytest

from seawall import Cache, ConfigError, UnstableArgument

T = TypeVar("T")
SECRET = "0123456789abcdef"


@pytest.fixture
def deploy(shared_rig, namespace, tmp_path):
    """Runs a version of one module in a process of its own. Returns what it prints, and whether it loaded."""

    def run(code, seed="1"):
        head = f"""
import dataclasses, enum, typing
from seawall import Cache
cache = Cache("{shared_rig("single").url}?timeout=10", namespace="{namespace}", secret="{SECRET}")
"""
        (tmp_path / "app.py").write_text(head + textwrap.dedent(code) + "\nprint(cache.stats().total.loads)")
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        shown, loads = done.stdout.splitlines()
        return shown, loads != "0"

    return run


def test_another_body_misses_and_comments_or_lines_do_not(deploy):
    code = """
        @cache.cached("rate", ttl=60)
        def rate():
            {note}
            class Local:
                size = 3
            try:
                return [{rate} for unit in "ab" if unit in {{"a", "x", "y", "z"}}]
            finally:
                {note}
                pass
        print(rate())"""
    assert deploy(code.format(rate=1, note="")) == ("[1]", True)
    assert deploy("\n\n" + code.format(rate=1, note='"""Docs."""  # and a comment\n'), seed="2") == ("[1]", False)
    assert deploy(code.format(rate=1.0, note="")) == ("[1.0]", True)


@pytest.mark.parametrize(
    "header",
    [
        "@dataclasses.dataclass\nclass Article:",
        "class Article(typing.NamedTuple):",
        "class Article(pydantic.BaseModel):",
    ],
    ids=["dataclass", "named tuple", "pydantic"],
)
def test_a_field_of_another_type_is_a_miss(deploy, header):
    code = f"""
{"import pydantic" * ("pydantic" in header)}
{header}
    labels: %s
LABELS = %r
articles = cache.get_or_load("articles", lambda: [Article(labels=LABELS)] * 10, ttl=60)
print(cache.get_or_load("article", lambda: Article(labels=LABELS), ttl=60).labels, articles[0].labels)"""
    assert deploy(code % ("str", "news")) == ("news news", True)
    assert deploy(code % ("list[str]", ["news"])) == ("['news'] ['news']", True)
    assert deploy(code % ("list[str]", ["news"]), seed="2") == ("['news'] ['news']", False)


def test_a_changed_class_inside_a_pickle_is_a_miss(deploy):
    code = """
        class Price:
            def __init__(self):
                self.%s = 5
        print(vars(cache.get_or_load("prices", lambda: {"tea": [Price()]}, ttl=60)["tea"][0]))"""
    assert deploy(code % "euros") == ("{'euros': 5}", True)
    assert deploy(code % "cents") == ("{'cents': 5}", True)
    assert deploy(code % "cents", seed="2") == ("{'cents': 5}", False)


def test_a_changed_class_as_an_argument_is_a_miss(deploy):
    code = """
        class Plan:
            RATE = %d
            def fee(self):
                return %d
        print(cache.cached("cost:{plan}", ttl=60)(lambda plan: plan.RATE + plan().fee())(Plan))"""
    assert [deploy(code % each) for each in [(1, 10), (2, 10), (2, 20), (2, 20)]] == [
        ("11", True),
        ("12", True),
        ("22", True),
        ("22", False),
    ]


def test_an_atomic_value_outlives_a_change_of_its_fields_types(deploy):
    code = """
        @dataclasses.dataclass
        class Cart:
            total: %s
        print(cache.atomic("cart").update(lambda cart: cart or Cart(%r)))"""
    assert deploy(code % ("int", 1))[0] == deploy(code % ("int | None", 2))[0] == "Cart(total=1)"


def test_a_function_that_is_defined_again_has_its_own_values(memory):
    def rate(x):
        return 1

    one = memory.cached(ttl=60)(rate)

    def rate(x):
        return 2

    two = memory.cached(ttl=60)(rate)
    assert [(one(0), two(0)) for _ in range(3)] == [(1, 2)] * 3


@pytest.mark.parametrize("memory_size", ["1MB", 0])
@pytest.mark.parametrize(
    "definition",
    [
        "@dataclasses.dataclass(frozen=True)\nclass Shape:\n    sides: int = 3",
        "@dataclasses.dataclass\nclass Shape:\n    sides: int = 3",
        "Shape = lambda: Kind.ONE\nclass Kind(enum.Enum):\n    ONE = 1",
        "class Shape:\n    pass",
    ],
    ids=["frozen", "mutable", "enum", "pickle"],
)
def test_after_a_reload_values_are_of_the_class_that_the_call_would_give(
    shared_rig, connect, namespace, tmp_path, monkeypatch, definition, memory_size
):
    (tmp_path / f"{namespace}.py").write_text(f"import dataclasses, enum\n{definition}\n")
    monkeypatch.syspath_prepend(tmp_path)
    shapes = importlib.import_module(namespace)
    cache = connect(shared_rig("single"), secret=SECRET, local_memory=memory_size)
    shape = cache.cached("shape", ttl=60)(lambda: [shapes.Shape()] * 9)
    for _ in range(3):
        assert {type(shape()[0]) for _ in range(3)} == {type(shapes.Shape())}
        old = shapes.Shape()
        importlib.reload(shapes)
    if "class Shape:\n    pass" not in definition:  # pickle refuses a class that its name no longer finds
        assert {type(cache.get_or_load("old", lambda: old, ttl=60)) for _ in range(3)} == {type(old)}
    del sys.modules[namespace]


@dataclass(frozen=True)
class Box(Generic[T]):
    size: int


class Page(pydantic.BaseModel, Generic[T]):
    pass


class Shop:
    class Item:
        pass


class Item:
    pass


def test_type_parameters_tell_calls_apart(memory):
    class Repository(Generic[T]):
        @memory.cached("model", ttl=60, ignore=["self"])
        def model(self):
            return repr(getattr(self, "__orig_class__", None))

    @memory.cached(ttl=60)
    def describe(thing):
        return repr(thing.__pydantic_generic_metadata__["args"] if isinstance(thing, type) else thing.__orig_class__)

    boxes = Box(1), Box(1)
    for box, parameter in zip(boxes, (int, str), strict=True):
        object.__setattr__(box, "__orig_class__", Box[parameter])
    for _ in range(3):
        assert Repository().model() == "None"
        assert [Repository[each]().model()[-5:] for each in (int, str)] == ["[int]", "[str]"]
        assert [describe(box)[-5:] for box in boxes] == ["[int]", "[str]"]
        assert [describe(Page[each]) for each in (Item, Shop.Item)] == [repr((Item,)), repr((Shop.Item,))]


def test_a_plain_functions_cls_is_an_argument_like_any_other(memory):
    def fare(cls, flight):
        return cls

    with pytest.raises(ConfigError, match="leaves out 'cls'"):
        memory.cached("fare:{flight}", ttl=60)(fare)
    keyed = memory.cached("fare:{cls}:{flight}", ttl=60)(fare)
    assert [keyed(cls, 1) for cls in ["economy", "business"] * 3] == ["economy", "business"] * 3
    assert keyed.many(["first", "economy"], flight=1) == ["first", "economy"]


def test_a_static_methods_cls_is_no_class():
    cache = Cache("memory://", namespace="n")
    with pytest.raises(ConfigError, match="leaves out 'cls'"):

        class Above:
            @cache.cached("above:{flight}", ttl=60)
            @staticmethod
            def fare(cls, flight): ...

    class Below:
        @staticmethod
        @cache.cached("below:{flight}", ttl=60)
        def fare(cls, flight): ...

    with pytest.raises(UnstableArgument, match=r"Add \{cls\} to the key"):
        Below.fare("economy", 1)
