"""The app: `"seawall.django"` in `INSTALLED_APPS`."""

from __future__ import annotations

from django.apps import AppConfig

from seawall.django import databases
from seawall.django.options import configured


class SeawallConfig(AppConfig):  # type: ignore[misc]
    name = "seawall.django"
    label = "seawall"
    verbose_name = "Seawall"

    def ready(self) -> None:
        setting = configured()
        for alias in setting.aliases:
            databases.watch(setting.cache, alias, setting.options)
