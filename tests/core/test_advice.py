"""Objects of frameworks, for which `ignore=` and `secret=` would be the wrong advice."""

import flask
import pytest
import sqlalchemy as sa
import starlette.requests
import starlette.responses
from django.http import HttpRequest, JsonResponse
from sqlalchemy.orm import Session

from seawall import UnstableArgument, UnsupportedValue


@pytest.mark.parametrize(
    "make",
    [lambda: object.__new__(HttpRequest), lambda: starlette.requests.Request({"type": "http"}), lambda: flask.request],
)
def test_a_view_that_takes_a_request_is_sent_to_the_page_cache(memory, make):
    view = memory.cached("view:{request}", ttl="5m")(lambda request: "a page")
    with flask.Flask("site").test_request_context(), pytest.raises(UnstableArgument, match=r"seawall\.web") as error:
        view(make())
    assert "ignore" not in str(error.value)


@pytest.mark.parametrize("make", [lambda: object.__new__(JsonResponse), starlette.responses.Response, flask.Response])
def test_so_is_one_that_returns_a_response(memory, make):
    with pytest.raises(UnsupportedValue, match=r"seawall\.web") as error:
        memory.get_or_load("view", make, ttl="5m")
    assert "secret" not in str(error.value)


def test_the_advice_for_rows_works(memory):
    engine = sa.create_engine("sqlite://", connect_args={"check_same_thread": False})
    query = sa.select(sa.literal(1).label("n"))
    with Session(engine) as session:
        for wrong in session.execute(query).all, session.execute(query).mappings().all, session.query:
            with pytest.raises(UnsupportedValue, match=r"row\._asdict\(\)"):
                memory.get_or_load("rows", wrong, ttl="5m")
        rows = memory.get_or_load("rows", lambda: [row._asdict() for row in session.execute(query)], ttl="5m")
        mapped = memory.get_or_load("maps", lambda: [dict(row) for row in session.execute(query).mappings()], ttl="5m")
    engine.dispose()
    assert rows == mapped == [{"n": 1}]
