import importlib.util
import json
import os

import pymysql

if not importlib.util.find_spec("MySQLdb"):
    pymysql.install_as_MySQLdb()

_given = json.loads(os.environ["SEAWALL_TEST_SITE"])
DATABASES = {"default": _given["database"], "unwatched": dict(_given["database"])}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    for _database in DATABASES.values():
        _database["OPTIONS"] = {"init_command": "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF"}
INSTALLED_APPS = ["seawall.django", "verify.orm.site"]
SEAWALL = {"DATABASES": ["default"], **_given["seawall"]}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = "for tests"
