"""Marks that narrow a test to one database, or to blocking code."""

import pytest

blocking = pytest.mark.parametrize("style", ["def"])
on_mariadb = pytest.mark.parametrize("kind", ["mariadb"])
on_postgresql = pytest.mark.parametrize("kind", ["postgresql"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
