"""The app: `"seawall.django"` in `INSTALLED_APPS`."""

from __future__ import annotations

from django.apps import AppConfig
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate

from seawall.django import databases
from seawall.django.options import configured
from seawall.django.runners import keep_from_the_site


class SeawallConfig(AppConfig):  # type: ignore[misc]
    name = "seawall.django"
    label = "seawall"
    verbose_name = "Seawall"

    def ready(self) -> None:
        holder = configured().cache._holder
        keep_from_the_site(holder, databases.stop_relays)
        holder.settings.tidiers.append(connections.close_all)  # as the end of a request would
        pre_migrate.connect(databases.create_outbox)
        connection_created.connect(databases.connected)
        for alias in connections:
            databases.watcher_of(alias)
        for connection in connections.all(initialized_only=True):
            if connection.connection is not None:
                databases.connected(connection=connection)
