import contextlib

import pytest

from tests.web.servers import Origin
from tests.web.support import Backend, Site


@pytest.fixture
def rig(shared_rig):
    return shared_rig("single")


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
def origin():
    with contextlib.closing(Origin()) as origin:
        yield origin


@pytest.fixture
def worker(process, backend):
    """`worker(routes, **options)` is one more process that serves the backend, by WSGI or by ASGI."""
    return lambda routes=None, **options: Site(process(), backend, routes, options)


@pytest.fixture
def site(worker):
    return worker({"/p/*": "5m"})


@pytest.fixture
def alone(memory, backend):
    """Like `worker`, on memory://."""
    return lambda routes=None, **options: Site(memory, backend, routes, options)
