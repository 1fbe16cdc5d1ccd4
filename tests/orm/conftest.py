import pytest

from tests.orm.steady import slow, steady, stuck  # noqa: F401
from verify.orm import store
from verify.servers.databases import SERVERS


@pytest.fixture(scope="session")
def servers():
    """`servers(kind)` is a database server that all tests share, started when first asked for."""
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = SERVERS[kind]()
            # On MariaDB any other database counts as a possible tenant, so there is one whichever tests ran before.
            started[kind].create()
        return started[kind]

    yield get
    for server in started.values():
        server.close()


@pytest.fixture(params=list(SERVERS))
def kind(request):
    """Each database in turn. Narrow it with `parametrize("kind", ...)`."""
    return request.param


@pytest.fixture
def rig(shared_rig):
    return shared_rig("single")


@pytest.fixture(scope="session")
def stores(servers):
    made = {}

    def get(kind):
        if kind not in made:
            made[kind] = store.Store(servers(kind).create())
        return made[kind]

    yield get
    for each in made.values():
        each.close()


@pytest.fixture
def plain(stores, kind):
    """The shared store with its first rows, and a way into it that no cache sees. Leave its schema alone."""
    stores(kind).refill()
    return stores(kind)


@pytest.fixture
def own(servers, kind):
    """A store whose schema the test may change."""
    made = store.Store(servers(kind).create())
    made.refill()
    yield made
    made.close()


@pytest.fixture(params=["def", "async"])
def style(request):
    return request.param


@pytest.fixture
def apps(rig, namespace):
    """`apps(store, style, **options)` is one more process of an application: a cache and a watched engine."""
    made = []

    def make(where, style="def", *, rig=rig, **options):
        made.append(store.App(where.database, rig, namespace, style, first=not made, **options))
        return made[-1]

    yield make
    for app in made:
        app.close()


@pytest.fixture
def app(apps, plain, style):
    return apps(plain, style)
