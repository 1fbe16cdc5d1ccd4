"""The app: `"seawall.django"` in `INSTALLED_APPS`."""

from __future__ import annotations

from django.apps import AppConfig
from django.db.models.signals import pre_migrate

from seawall.django import databases
from seawall.django.options import configured


class SeawallConfig(AppConfig):  # type: ignore[misc]
    name = "seawall.django"
    label = "seawall"
    verbose_name = "Seawall"

    def ready(self) -> None:
        setting = configured()
        pre_migrate.connect(databases.create_outbox)
        for alias in setting.aliases:
            databases.watch(setting.cache, alias, setting.options)
