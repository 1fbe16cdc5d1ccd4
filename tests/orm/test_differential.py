import pytest

from seawall.orm.changes import Changes
from verify.orm import store
from verify.orm.differential import play
from verify.orm.sqlalchemy_world import World


def differ(app, operations, seed):
    models = [mapper.class_ for mapper in store.Base.registry.mappers]
    return app.run(lambda: play(World(app, models, ["cheap"]), operations, seed))


def test_every_cached_answer_is_the_true_one(app, style):
    counts = differ(app, 500, seed=len(style + app.kind))
    assert counts["hits"] > 50 and counts["commits"] > 10


@pytest.mark.parametrize("kind", ["sqlite"])
def test_it_notices_a_tracker_that_forgets_old_values(apps, plain, monkeypatch):
    updated = Changes.updated
    monkeypatch.setattr(
        Changes, "updated", lambda self, layout, table, old, *rest: updated(self, layout, table, [], *rest)
    )
    with pytest.raises(AssertionError, match="seed 1, query"):
        differ(apps(plain), 20_000, seed=1)
