"""One run of the application, as the loader of a page. The ASGI and WSGI sides feed it what they are given."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from seawall.ext import Load, running_load
from seawall.ext.toolkit import log
from seawall.web.clients import echoed_headers, shows_address
from seawall.web.fields import Changes, Header, by_name, number
from seawall.web.freshness import MISSING, Freshness, freshness_of, unexplained_header
from seawall.web.headers import CONDITIONS, SERVER_USER, printable
from seawall.web.page import Page, Reply, make_page, outcome
from seawall.web.requests import Request, surrogate_keys
from seawall.web.rules import Rules
from seawall.web.stale import RenderFailed, StalePage

_ERRORS = frozenset({500, 502, 503, 504})  # RFC 5861
_PLAIN_CREDENTIALS = (b"", b"cookie", b"authorization", SERVER_USER)  # these surprise nobody, and go unnamed


class Render:
    """One request that missed the local hit, and the run of the application that it may come to need.

    `Pages` notes here how the lookup went, and a gateway what it knows of its upstream. The rest is its own.
    """

    blocking: bool
    stale: StalePage  # of its latest lookup
    running: Load | None = None  # the load that it is, unless it only confirms a page that must always be confirmed
    old: Page | None = None  # the page that the application is asked to confirm
    started = False
    detached = False  # it runs in the background, as its client got the stale page
    reason = b"miss"  # why the request went to the application, in the words of RFC 9211
    unknown_header = b""  # the one that kept the response from being stored
    passed_name = ""  # the name whose hit-for-pass mark sent the request straight there
    status = 0
    freshness: Freshness | None = None
    unreachable = False  # set by a gateway whose upstream gave no answer
    is_unfit = False  # the response is not for others, for a reason that `freshness_of` cannot see
    if_missing: Sequence[str] = ()  # more names for a 404 to depend on

    def __init__(self, rules: Rules, request: Request, asked: Sequence[Header], peer: str) -> None:
        self.rules = rules
        self.request = request
        self.asked = asked
        self._peer = peer.encode(errors="replace")  # the address at the other end of the connection
        self.chunks: list[bytes] = []
        self.size = 0
        self.length: int | None = None  # as announced
        self._headers: list[Header] = []
        self._error: Exception | None = None  # that the application raised

    @property
    def is_shared(self) -> bool:
        """False if the application read something that makes its response one client's own."""
        return self.running is None or self.running.is_shared

    def load(self) -> Any:
        """Run the application until `finish` can be called, and return what that does."""
        raise NotImplementedError

    def start(self) -> Changes:
        """The changes to the request's headers that make its response fit for other clients too."""
        if self.old is None:
            load = self.running = running_load(even_untracked=True)
            self.detached = load is not None and load.request.in_background
            self.old = self.stale.valid_page()
        self.started = True  # after `detached`, as the request's own thread may be reading both
        if self.old is not None:
            self.reason = b"stale"
        changes = {
            **self.rules.hidden(self.asked),
            **dict.fromkeys(CONDITIONS),
            **(self.old.validators() if self.old else {}),
        }
        return {**changes, b"accept-encoding": b"identity"} if self.rules.compress else changes

    def freshness_of(self, status: int, headers: Sequence[Header]) -> Freshness | None:
        fields, now = by_name(headers), time.time()
        freshness = freshness_of(self.rules, self.request, status, fields, now)
        if freshness is not None and self.request.unknown:
            self.unknown_header = unexplained_header(self.rules, self.request, fields, now)
        return None if self.unknown_header else freshness

    def forwarded(self) -> Header:
        """The Cache-Status of a response that goes to its client as the application gave it."""
        name = self.unknown_header or self.request.credential
        if self.request.bypass or name in _PLAIN_CREDENTIALS:
            return outcome(b"fwd=" + self.reason)
        return outcome(b'fwd=bypass; detail="%b"' % printable(name))

    def begin(self, status: int, headers: list[Header]) -> bool:
        """Take the start of the response. True if its body is wanted."""
        self.status, self._headers = status, headers
        if self.old is not None and self.is_confirmation():
            self._headers = self.old.confirmed_by(headers)
            self.freshness = self.freshness_of(self.old.status, self._headers)
            return True
        self.freshness = self.freshness_of(status, headers)
        self.length = 0 if status == 204 else number(by_name(headers).get(b"content-length"))
        return self.freshness is not None and not self.is_unfit and (self.length or 0) <= self.rules.max_body

    def add(self, chunk: bytes) -> bool:
        """Take a part of the body. True if the rest is wanted."""
        self.chunks.append(chunk)
        self.size += len(chunk)
        return self.size <= self.rules.max_body

    def is_confirmation(self) -> bool:
        return self.status == 304 and self.old is not None and bool(self.old.given)

    def finish(self, *, whole: bool) -> Page | None:
        """The page, or None if the response is not for others. Raises `RenderFailed` if an old page will do."""
        raised = self._error is not None
        if (raised or self.status in _ERRORS) and self.stale.may_replace_error(unreachable=self.unreachable):
            raise RenderFailed(0 if raised else self.status, self.unreachable)
        if not whole or raised or self.is_unfit or self.freshness is None or self.length not in (None, self.size):
            return None
        response = self.confirmed() or (self.status, self._headers, b"".join(self.chunks))
        text = b"\n".join([*(value for _, value in response[1]), response[2]])
        echoed = {name for name in echoed_headers(self.asked, text) if not self.rules.roles.is_ignored(name)}
        # No header tells such pages apart. But a client on the server's own machine has the address of every link.
        if shows_address(self._peer, text) and self._peer not in by_name(self.asked).get(b"host", b""):
            return None
        if self.old is not None and self.is_confirmation():
            echoed.update(self.old.vary)  # the body is still the one that was made for those values
        self._depend(response[0])
        return make_page(self.rules, self.request, self.asked, response, self.freshness, echoed)

    def confirmed(self) -> Reply | None:
        """The old response, if the application answered 304. The client did not ask for that, and gets this."""
        if self.old is None or not self.is_confirmation():
            return None
        return self.old.status, self._headers, self.old.body

    def log_error(self) -> None:
        """For an exception that the server will not see."""
        if self._error is not None:
            log.error("The render of %r failed.", self.request.target.path, exc_info=self._error)

    def _depend(self, status: int) -> None:
        if (load := running_load(even_untracked=True)) is None:
            return
        load.depend_on_valid([*surrogate_keys(self._headers), *(self.if_missing if status in MISSING else ())])
        if self.is_confirmation() and self.stale.found is not None:
            # The application may have answered 304 without reading what the page was built from.
            load.revalidate(self.stale.found[1])
