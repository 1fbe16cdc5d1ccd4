"""Whole projects, each in a process of its own: their test runs, their aliases and their relays."""

import os
import subprocess
import sys
import textwrap

import pytest

MODELS = """
from django.db import models
from seawall.django import cache

class Product(models.Model):
    price = models.IntegerField()

@cache.cached("prices:{using}", ttl="1h")
def prices(using="default"):
    return list(Product.objects.using(using).values_list("price", flat=True))

@cache.cached("first:{topic}", ttl="1h", ignore=["name"])
def first(topic, name):
    return name
"""


@pytest.fixture
def project(tmp_path, rig, namespace):
    """`project(databases, **seawall)` writes one, and returns a way to run `manage.py` in it."""

    def make(databases=None, tests="", **seawall):
        databases = databases or {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db")}}
        seawall = {"URL": f"{rig.url}?timeout=10", "NAMESPACE": namespace, **seawall}
        (tmp_path / "shop").mkdir()
        files = {
            "settings.py": f"DATABASES = {databases!r}\nSEAWALL = {seawall!r}\nSECRET_KEY = 'for tests'\n"
            "INSTALLED_APPS = ['seawall.django', 'shop']\nDEFAULT_AUTO_FIELD = 'django.db.models.BigAutoField'",
            "shop/__init__.py": "",
            "shop/models.py": MODELS,
            "shop/tests.py": "from django.test import *\nfrom shop.models import *\n" + textwrap.dedent(tests),
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return manage

    def manage(*arguments):
        if arguments[0] == "shell":
            arguments = ("shell", "-v0", "-c", "from shop.models import *\n" + textwrap.dedent(arguments[1]))
        environment = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
        command = [sys.executable, "-m", "django", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return make


def test_tests_and_the_site_never_see_each_others_values(project):
    tests = """
        from seawall.testing import Sandbox

        class WithNoDatabase(SimpleTestCase):
            def test_1(self):
                with Sandbox():
                    assert first("a", "sandbox") == "sandbox"

            def test_2(self):
                assert [first("a", "tests"), first("b", "tests")] == ["tests", "tests"]
    """
    manage = project(tests=tests)
    manage("shell", "first('a', 'site')")
    manage("test")
    assert manage("shell", "print(first('a', 'worker'), first('b', 'worker'))") == "site worker"


def test_a_site_that_keeps_its_mail_in_memory_is_no_test(project):
    code = """
        from django.core.mail.backends.locmem import EmailBackend
        from django.db import connection
        EmailBackend()
        connection.ensure_connection()
        first("a", "site")
    """
    manage = project()
    manage("shell", code)
    assert manage("shell", "print(first('a', 'worker'))") == "site"


@pytest.mark.parametrize("inner", ["Product.objects.cache().get(pk=1).price", "cacheops.cache.get('price')"])
def test_what_is_built_on_a_hit_of_cacheops_is_not_stored(project, rig, tmp_path, namespace, inner):
    code = f"""
        import cacheops
        for price in 5, 6:
            Product(pk=1, price=price).save()
            cacheops.cache.set("price", Product.objects.cache().get(pk=1).price)
            print(cache.get_or_load("outer", lambda: {inner}, ttl="1h"))
    """
    manage = project()
    with (tmp_path / "settings.py").open("a") as settings:
        settings.write(f"\nINSTALLED_APPS += ['cacheops']\nCACHEOPS_REDIS = {rig.url!r}\n")
        settings.write(f"CACHEOPS = {{'shop.*': {{'timeout': 60}}}}\nCACHEOPS_PREFIX = lambda _: {namespace!r}")
    manage("migrate", "--run-syncdb")
    assert manage("shell", code).split() == ["5", "6"]


def test_no_relay_runs_under_the_test_runner(project, servers):
    tests = """
        import threading

        class Prices(TransactionTestCase):
            def test(self):
                assert prices() == []
                Product.objects.create(price=5)
                assert prices() == [5]
                assert "seawall-relay" not in [thread.name for thread in threading.enumerate()]
    """
    database = servers("postgresql").create()
    project({"default": database.django}, tests, OUTBOX=True)(
        "test", "--noinput"
    )  # which ends by dropping its database


def test_an_alias_that_is_added_later_is_watched(project, tmp_path):
    code = f"""
        from django.core.management import call_command
        from django.db import connections
        connections.settings["tenant"] = {{**connections.settings["default"], "NAME": {str(tmp_path / "tenant")!r}}}
        call_command("migrate", run_syncdb=True, database="tenant", verbosity=0)
        before = prices("tenant")
        Product.objects.using("tenant").create(price=5)
        print(before, prices("tenant"))
    """
    assert project()("shell", code) == "[] [5]"


def test_a_replica_gets_no_relay_and_a_lag(project, tmp_path):
    code = """
        import threading
        from django.db import connections
        for connection in connections.all():
            connection.ensure_connection()
        print([thread.name for thread in threading.enumerate()].count("seawall-relay"))
        print(cache._runtime_ref.settings.replica_lag)
    """
    primary = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db")}
    manage = project({"default": primary, "replica": {**primary, "TEST": {"MIRROR": "default"}}}, OUTBOX=True)
    assert manage("shell", code).split() == ["1", "2.0"]


def test_a_relay_takes_no_connection_from_the_pool(project, servers):
    code = """
        from django.db import connection
        from seawall.django.databases import opener
        connection.settings_dict["OPTIONS"]["pool"] = True
        print(opener("default")(lambda link: link.query("SELECT 1")), connection._connection_pools)
    """
    assert project({"default": servers("postgresql").create().django})("shell", code) == "[(1,)] {}"
