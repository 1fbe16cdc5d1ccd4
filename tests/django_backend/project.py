"""Models, querysets, sessions, pages and a forked worker, in a process whose Django is its own."""

import asyncio
import os
import sys
import warnings

import django
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext
from django.views.decorators.cache import cache_page


def models():
    from django.contrib.auth.models import Group, User

    call_command("migrate", verbosity=0)
    ann = User.objects.create(username="ann")
    ann.groups.add(Group.objects.create(name="staff"))
    cache.set_many({"ann": ann, "all": User.objects.prefetch_related("groups")})
    asyncio.run(cache.aset("lazy", User.objects.all()))
    with CaptureQueriesContext(connection) as queries:
        for _ in range(3):
            assert (cache.get("ann"), cache.get("ann").username, list(cache.get("lazy"))) == (ann, "ann", [ann])
            assert [group.name for user in cache.get("all") for group in user.groups.all()] == ["staff"]
            cache.get("ann").username = "changed"
    assert not queries

    class Woken(User):
        class Meta:
            proxy, app_label = True, "auth"

        def __setstate__(self, state):
            super().__setstate__({**state, "mark": object()})

    cache.set_many({"member": User.groups.through.objects.select_related("user").get(), "woken": Woken(id=1)})
    with CaptureQueriesContext(connection) as queries:
        for _ in range(3):
            member = cache.get("member")
            assert (member.user.username, member._state.db, member._state.adding) == ("ann", "default", False)
            member.user.username, member.user, member._state.db = "changed", None, "other"
            assert cache.get("woken").mark is not cache.get("woken").mark
    assert not queries


def sessions():
    session = SessionStore()
    session["user"] = 7
    session.create()
    key = session.session_key
    assert SessionStore(key)["user"] == asyncio.run(SessionStore(key).aget("user")) == 7
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if not (worker := os.fork()):
        SessionStore(key).flush()
        os._exit(0)
    assert os.waitpid(worker, 0)[1] == 0
    assert "user" not in SessionStore(key)


def pages():
    bodies = iter(["first", "second"])
    view = cache_page(60)(lambda request: HttpResponse(next(bodies)))
    assert [view(RequestFactory().get("/")).content for _ in range(2)] == [b"first", b"first"]


if __name__ == "__main__":
    settings.configure(
        SECRET_KEY="only for this test",
        ALLOWED_HOSTS=["testserver"],
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[2]}},
        CACHES={"default": {"BACKEND": "seawall.django.backend.SeawallCache", "LOCATION": f"{sys.argv[1]}?timeout=10"}},
    )
    django.setup()
    models()
    sessions()
    pages()
