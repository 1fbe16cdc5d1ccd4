"""One run of the application, as the loader of a page. The ASGI and WSGI sides feed it what they are given."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from seawall.core.engine import log
from seawall.core.scope import current
from seawall.web.calls import PageCall
from seawall.web.fields import Changes, Header, by_name, number
from seawall.web.page import Page, Reply, make_page
from seawall.web.requests import CONDITIONS, Request, surrogate_keys
from seawall.web.rules import Rules
from seawall.web.terms import MISSING, Terms, judge

_ERRORS = frozenset({500, 502, 503, 504})  # RFC 5861


class Failed(Exception):
    """Stands for the application's error, which is not for the requests that waited to see."""

    def __init__(self, status: int, unreachable: bool) -> None:
        super().__init__(f"the application answered {status}" if status else "the application raised an exception")
        self.unreachable = unreachable


class Render:
    blocking: bool
    call: PageCall
    old: Page | None = None  # the page that the application is asked to confirm
    started = False
    detached = False  # its request has been answered with the stale page
    reason = b"miss"  # why the request went to the application, in the words of RFC 9211
    watched = ""  # the name whose pass mark sent the request straight there
    status = 0
    terms: Terms | None = None
    unreachable = False  # set by a gateway whose upstream gave no answer
    is_unfit = False  # the response is not for others, for a reason that `judge` cannot see
    if_missing: Sequence[str] = ()  # more names for a 404 to depend on

    def __init__(self, rules: Rules, request: Request, asked: Sequence[Header]) -> None:
        self.rules = rules
        self.request = request
        self.asked = asked
        self.chunks: list[bytes] = []
        self.size = 0
        self.length: int | None = None  # as announced
        self._headers: list[Header] = []
        self._error: Exception | None = None  # that the application raised

    def load(self) -> Any:
        """Run the application until `finish` can be called, and return what that does."""
        raise NotImplementedError

    def start(self) -> Changes:
        """The changes to the request's headers that make its response fit for other clients too."""
        if self.old is None:
            self.detached = self.call.answered
            if (old := self.call.standing()) is not None:
                self.old = old[0]
        self.started = True  # after `detached`, as the request's own thread may be reading both
        if self.old is not None:
            self.reason = b"stale"
        changes = {
            **self.rules.hidden(self.asked),
            **dict.fromkeys(CONDITIONS),
            **(self.old.validators() if self.old else {}),
        }
        return {**changes, b"accept-encoding": b"identity"} if self.rules.compress else changes

    def judge(self, status: int, headers: Sequence[Header]) -> Terms | None:
        return judge(self.rules, self.request, status, by_name(headers), time.time())

    def begin(self, status: int, headers: list[Header]) -> bool:
        """Take the start of the response. True if its body is wanted."""
        self.status, self._headers = status, headers
        if self.old is not None and self.is_confirmation():
            self._headers = self.old.confirmed_by(headers)
            self.terms = self.judge(self.old.status, self._headers)
            return True
        self.terms = self.judge(status, headers)
        self.length = 0 if status == 204 else number(by_name(headers).get(b"content-length"))
        return self.terms is not None and not self.is_unfit and (self.length or 0) <= self.rules.max_body

    def add(self, chunk: bytes) -> bool:
        """Take a part of the body. True if the rest is wanted."""
        self.chunks.append(chunk)
        self.size += len(chunk)
        return self.size <= self.rules.max_body

    def is_confirmation(self) -> bool:
        return self.status == 304 and self.old is not None and bool(self.old.given)

    def finish(self, *, whole: bool) -> Page | None:
        """The page, or None if the response is for its own request alone. Raises `Failed` if an old page will do."""
        raised = self._error is not None
        if (raised or self.status in _ERRORS) and self.call.spare(unreachable=self.unreachable) is not None:
            raise Failed(0 if raised else self.status, self.unreachable)
        if not whole or raised or self.is_unfit or self.terms is None or self.length not in (None, self.size):
            return None
        response = self.confirmed() or (self.status, self._headers, b"".join(self.chunks))
        self._depend(response[0])
        return make_page(self.rules, self.request, self.asked, response, self.terms, time.time())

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
        if (scope := current.get()) is None or (frame := scope.running()) is None:
            return
        frame.late.update(surrogate_keys(self._headers), self.if_missing if status in MISSING else ())
        if self.is_confirmation() and self.call.old is not None:
            # The application may have answered 304 without reading what the page was built from.
            frame.need(self.call.old[1].needs.items())
            frame.born = min(frame.born, self.call.held_since)
