"""The app: `"seawall.django"` in `INSTALLED_APPS`."""

from __future__ import annotations

import functools
from typing import Any

from django.apps import AppConfig
from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate

from seawall.django import databases, objects, origins
from seawall.django.options import configured
from seawall.django.runners import keep_from_the_site
from seawall.orm import arguments
from seawall.orm.loads import Moment


class SeawallConfig(AppConfig):  # type: ignore[misc]
    name = "seawall.django"
    label = "seawall"
    verbose_name = "Seawall"

    def ready(self) -> None:
        holder = configured().cache._holder
        keep_from_the_site(holder, databases.stop_relays)
        holder.settings.tidiers.append(connections.close_all)  # as the end of a request would
        arguments.watch(holder.settings)
        _follow_django()
        pre_migrate.connect(databases.create_outbox)
        connection_created.connect(databases.connected)
        for alias in connections:
            databases.watcher_of(alias)
        for connection in connections.all(initialized_only=True):
            if connection.connection is not None:
                databases.connected(connection=connection)


@functools.cache
def _follow_django() -> None:
    holder, enter = configured().cache._holder, transaction.Atomic.__enter__

    @functools.wraps(enter)
    def enter_and_expect(block: Any) -> None:
        # The tasks of an `async_to_sync` inside the block write through this thread's connection.
        enter(block)
        if (tracker := vars(transaction.get_connection(block.using)).get("_seawall")) is not None:
            tracker.expect_writes()

    transaction.Atomic.__enter__ = enter_and_expect
    origins.follow(lambda: Moment(holder.live().engine))
    arguments.add_orm(objects.inspector_of)
