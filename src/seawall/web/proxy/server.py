"""Runs the gateway on Granian's workers."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import logging
import resource
import socket

from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.log import LogLevels

from seawall.core.errors import ConfigError, SeawallError
from seawall.web.proxy.config import Config
from seawall.web.proxy.gateway import Gateway

_MOST_REQUESTS = 4096  # that wait for a worker; more wait a second and then get 503
_FILES = 65536
_LARGEST_HEAD = 128 * 1024
_TIME_TO_STOP = 10  # seconds, after which open streams are cut


def check(config: Config) -> None:
    """Raises `ConfigError` for any setting that a worker would refuse."""
    try:
        ipaddress.ip_address(config.host)
    except ValueError:
        raise ConfigError(f'listen: {config.host!r} must be an IP address, as in "127.0.0.1:8080".') from None
    Gateway(config)


def serve(config: Config) -> None:
    # Granian shares a port with whoever allows that, so a second proxy would silently take half of the requests.
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        socket.create_server((config.host, config.port), family=family).close()
    except OSError as error:
        raise SeawallError(f"Cannot listen on {config.host}:{config.port}: {error.strerror}.") from None
    # The usual soft limit of 1,024 files is less than one burst of clients needs.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _FILES if hard < 0 else min(hard, _FILES)), hard))
    print(f"Seawall is listening on {config.host}:{config.port}, in front of {config.upstream}", flush=True)
    Granian(
        "seawall",
        address=config.host,
        port=config.port,
        interface=Interfaces.ASGI,
        workers=config.workers,
        http=HTTPModes.http1,
        backlog=_MOST_REQUESTS,
        backpressure=_MOST_REQUESTS,
        http1_settings=HTTP1Settings(max_buffer_size=_LARGEST_HEAD),
        log_level=LogLevels.warning,
        respawn_failed_workers=True,
        workers_kill_timeout=_TIME_TO_STOP,
    ).serve(target_loader=functools.partial(_build, config), wrap_loader=False)


def _build(config: Config) -> Gateway:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    return Gateway(config)
