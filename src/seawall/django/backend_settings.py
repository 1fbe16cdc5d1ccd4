"""From the `LOCATION` and `OPTIONS` that Django's Redis backend takes, to a `Cache`."""

from __future__ import annotations

import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from django.core.exceptions import ImproperlyConfigured

from seawall.cache import Cache
from seawall.django.options import is_configured
from seawall.django.runners import keep_from_the_site
from seawall.errors import ConfigError

# Only before a scheme, since one Sentinel or Cluster URL has commas between its hosts.
_NEXT_SERVER = re.compile(r"[;,]\s*(?=[A-Za-z+]+://)")
_IN_URL = (
    *("db", "username", "password", "timeout", "sentinel_username", "sentinel_password"),
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname"),
)
# These tune redis-py, which is not used here, or Django's own culling, which no Redis backend does.
_WITHOUT_EFFECT = frozenset(
    {"pool_class", "parser_class", "max_connections", "health_check_interval", "protocol", "client_name"}
    | {"retry", "retry_on_timeout", "retry_on_error", "socket_keepalive", "socket_keepalive_options"}
    | {"socket_connect_timeout", "socket_read_size", "MAX_ENTRIES", "CULL_FREQUENCY"}
)
_OWN = ("namespace", "local_memory", "serializer")

# Django makes a backend for each thread and each async request. They share connections and the local tier.
_caches: dict[tuple[str, str, object], Cache] = {}


def cache_for(location: object, options: Mapping[str, Any]) -> Cache:
    which = _url(location, options), options.get("namespace", "django"), options.get("local_memory")
    if which not in _caches:
        try:
            cache = Cache(which[0], namespace=which[1], local_memory=which[2])
        except ConfigError as error:
            raise ImproperlyConfigured(f"In CACHES: {error}") from None
        if is_configured():
            keep_from_the_site(cache, lambda: None)  # along with the project's cache, which depends on it
        _caches.setdefault(which, cache)
    return _caches[which]


def _url(location: object, options: Mapping[str, Any]) -> str:
    """The first server is the primary. The others are left out: a replica could serve what was overwritten."""
    servers = _NEXT_SERVER.split(location) if isinstance(location, str) else location
    if not isinstance(servers, list | tuple) or not servers or not isinstance(servers[0], str) or not servers[0]:
        raise ImproperlyConfigured('In CACHES, LOCATION must be a URL such as "redis://localhost:6379", or a list.')
    base, _, query = servers[0].partition("?")
    for name in options:
        if name not in (*_IN_URL, *_OWN, "socket_timeout") and name not in _WITHOUT_EFFECT:
            known = ", ".join((*_OWN, "socket_timeout", *_IN_URL))
            raise ImproperlyConfigured(f"In CACHES, Seawall has no option {name!r}. It takes: {known}.")
    if base == "memory://":
        return servers[0]
    given = {name: value for name, value in options.items() if name not in _OWN}
    # As in redis-py, what the URL says comes before the options.
    authority, _, path = base.partition("://")[2].partition("/")
    username, _, password = authority.rpartition("@")[0].partition(":")
    in_url = {"username": username, "password": password, "db": re.fullmatch(r"(.*/)?\d+/?", path)}
    if base.startswith("unix"):
        del in_url["db"]
    given = {name: value for name, value in given.items() if not in_url.get(name)}
    given.update(parse_qsl(query, keep_blank_values=True))
    if "socket_timeout" in given:
        given["timeout"] = given.pop("socket_timeout")
    if "ssl_cert_reqs" in given:
        given["ssl_cert_reqs"] = _verification(given["ssl_cert_reqs"])
    kept = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT and value is not None}
    return f"{base}?{urlencode(kept, quote_via=quote)}" if kept else base


def _verification(value: object) -> object:
    if value is None or value == ssl.CERT_NONE:
        return "none"
    return "required" if value in (ssl.CERT_OPTIONAL, ssl.CERT_REQUIRED, "optional") else value
