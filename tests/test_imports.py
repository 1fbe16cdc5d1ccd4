"""The shape of the source: imports point one way, and nobody reaches into another package."""

import ast
import graphlib
from pathlib import Path

import pytest

import seawall

SOURCE = Path(seawall.__file__).parent

# A package imports only from itself and from the rows above it.
LAYERS = [
    {"errors"},
    {"_base"},
    {"_codec"},
    {"_keys"},
    {"_tiers"},
    {"_core"},
    {"_redis"},
    {"_memory"},
    {"_runtime"},
    {"bloom"},
    {"_decorator"},
    {"ext"},
    {"atomics", "ambient"},
    {"ops"},
    {"cache"},
    {""},
    {"testing", "web", "orm", "outbox"},
    {"sqlalchemy", "django", "drill"},
    {"cli"},
    {"__main__"},
]
# These put the private packages together. All others are built on `Cache` and `ext`, as a third party's would be.
INSIDERS = {"", "bloom", "cache", "ext", "testing"}


class Tree:
    """Modules by name, each as its source."""

    def __init__(self, sources):
        self.modules = {name: ast.parse(source) for name, source in sources.items()}

    def imports(self, module):
        """Those of ours that it imports anywhere: under TYPE_CHECKING and in functions too."""
        for node in ast.walk(self.modules[module]):
            if isinstance(node, ast.Import):
                yield from ((alias.name, "") for alias in node.names if alias.name in self.modules)
            elif isinstance(node, ast.ImportFrom) and node.module in self.modules:
                for alias in node.names:
                    whole = f"{node.module}.{alias.name}"
                    yield (whole, "") if whole in self.modules else (node.module, alias.name)

    def cycle(self):
        graph = {module: {target for target, _ in self.imports(module)} for module in self.modules}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            return error.args[1]
        return []

    def upward(self):
        level = {package: number for number, layer in enumerate(LAYERS) for package in layer}
        return [
            f"{module} imports {target}"
            for module in self.modules
            for target, _ in self.imports(module)
            if level[package_of(target)] > level[package_of(module)]
        ]

    def private_imports(self):
        return [
            f"{module} imports {target} {name}".strip()
            for module in self.modules
            for target, name in self.imports(module)
            if package_of(target) != package_of(module)
            and (is_private(name) or (is_private(package_of(target)) and not is_insider(package_of(module))))
        ]

    def private_attributes(self):
        """Each use of `thing._name` where only another package of ours defines that name."""
        defined, used = {}, []
        for module, tree in self.modules.items():
            imported = {target.rpartition(".")[2]: target for target, name in self.imports(module) if not name}
            for node in ast.walk(tree):
                if isinstance(node, ast.Attribute) and is_private(node.attr):
                    if isinstance(node.value, ast.Name) and node.value.id in imported:
                        defined.setdefault(node.attr, set()).add(package_of(imported[node.value.id]))
                    if not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")):
                        used.append((module, node.attr))
                    elif isinstance(node.ctx, ast.Store):
                        defined.setdefault(node.attr, set()).add(package_of(module))
                elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node not in tree.body:
                    defined.setdefault(node.name, set()).add(package_of(module))
                elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                    defined.setdefault(node.target.id, set()).add(package_of(module))
        return [
            f"{module} uses .{name}"
            for module, name in used
            if name in defined and package_of(module) not in defined[name] and (module, name) not in OTHER_LIBRARIES
        ]


# Private attributes of other libraries, whose names some class of ours happens to have too.
OTHER_LIBRARIES = {
    ("seawall._core.threads", "_run"),  # of gevent's Greenlet
    ("seawall.django.hooks", "_close"),  # of Django's connection
    ("seawall.django.contexts", "_active"),  # of Django's translation and timezone modules
    ("seawall.django.hooks", "_commit"),  # of Django's connection
    ("seawall.django.contexts", "_connections"),  # of Django's ConnectionHandler
    ("seawall.sqlalchemy.sessions", "_connections"),  # of SQLAlchemy's SessionTransaction
    ("seawall.sqlalchemy.queries", "_connections"),  # the same
    ("seawall.sqlalchemy.engines", "_rows"),  # of SQLAlchemy's adapter for an async cursor
    ("seawall.django.hooks", "_pool"),  # of psycopg's connection
    ("seawall.django.spares", "_pool"),  # of psycopg's ConnectionPool
    ("seawall.django.spares", "_connect"),  # the same
    ("seawall.django.spares", "_lock"),  # the same
    ("seawall.sqlalchemy.engines", "_pool"),  # of SQLAlchemy's pooled connection
    ("seawall.sqlalchemy.spares", "_pool"),  # of SQLAlchemy's QueuePool
}


def package_of(module):
    return [*module.split("."), ""][1]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def is_insider(package):
    return is_private(package) or package in INSIDERS


@pytest.fixture(scope="module")
def source():
    parts = {file: file.relative_to(SOURCE.parent).with_suffix("").parts for file in SOURCE.rglob("*.py")}
    return Tree({".".join(each).removesuffix(".__init__"): file.read_text() for file, each in parts.items()})


@pytest.mark.parametrize("check", [Tree.cycle, Tree.upward, Tree.private_imports, Tree.private_attributes])
def test_the_source_keeps_its_shape(source, check):
    assert check(source) == []


@pytest.mark.parametrize(
    ("check", "one", "other"),
    [
        (Tree.cycle, "if TYPE_CHECKING:\n    from seawall.web.b import B", "def f():\n    import seawall.web.a"),
        (Tree.upward, "def f():\n    from seawall.cli import main", ""),
        (Tree.private_imports, "from seawall._core import read", ""),
        (Tree.private_imports, "from seawall.cache import _limit", ""),
        (Tree.private_attributes, "cache._registry.clear()", ""),
        (Tree.private_attributes, "from seawall import cli\ncli._main()", ""),
    ],
)
def test_each_check_can_fail(check, one, other):
    others = {"seawall": "", "seawall.cli": "", "seawall._core": "", "seawall.cache": "self._registry = {}"}
    assert check(Tree({"seawall.web.a": one, "seawall.web.b": other, **others}))
    assert not check(Tree({"seawall.web.a": "", "seawall.web.b": other, **others}))
