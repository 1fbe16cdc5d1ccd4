"""The relay: reads the outbox, invalidates, and only then deletes what it read.

It keeps no position, so the order of commits does not matter. It takes no lock, so a relay that hangs holds up no
other. Two relays may deliver the same row, which costs a miss.
"""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from seawall.errors import SeawallError
from seawall.ext.toolkit import EVERYTHING, Run, Steps, Wait, log
from seawall.orm import commits
from seawall.orm.catalog import OUTBOX
from seawall.orm.changes import Changes
from seawall.orm.isolation import read_committed
from seawall.orm.link import Link
from seawall.orm.outlines import Outline
from seawall.orm.schema import ANY_WRITE, Table
from seawall.orm.schema_cache import Layout, SchemaCache
from seawall.orm.variants import Choice
from seawall.orm.writes import Sweep
from seawall.outbox import table as outbox
from seawall.outbox.refreshes import Refreshes

INTERVAL = 0.2
_AT_ONCE = 1000
_AFTER_FAILURE = 0.5
_PATIENCE = 5.0  # a failure is not reported sooner, as the first migration may be about to create the table
_ON_REPLICA = 2.0  # then it connects again, as the address may lead to a new primary

# Calls its argument with a new connection that commits each statement or has `finish`, and closes it. It blocks.
Opener = Callable[[Callable[[Link], Any]], Any]


class ReadOnly(SeawallError):
    """The rows are for the primary's relay. On MySQL, a user who may delete them here would stop replication."""


@dataclass(slots=True)
class Relay:
    """Delivers one database's outbox. One thread runs it."""

    schemas: SchemaCache
    opener: Opener
    interval: float = INTERVAL
    delivered: int = 0
    _table: str = OUTBOX
    _failing_since: float | None = None
    _has_warned: bool = False
    _refreshes: Refreshes = field(default_factory=Refreshes)

    def job(self) -> Steps[None]:
        """Deliver until the cache is closed, whatever happens to the database."""
        process = self.schemas.process
        while not process.closing.fired:
            try:
                yield Run(self.opener, (self._serve,), None)
            except ReadOnly as error:
                log.debug("The relay waits. %s", error)
                yield Wait([process.closing], process.now() + _ON_REPLICA)
            except Exception as error:
                now = process.now()
                if self._failing_since is None:
                    self._failing_since = now
                if now >= self._failing_since + _PATIENCE and not self._has_warned and not process.closing.fired:
                    log.warning("The relay cannot work through the outbox, and keeps trying: %s", error)
                    self._has_warned = True
                yield Wait([process.closing], now + _AFTER_FAILURE)

    def prepare(self, link: Link) -> None:
        self._table = outbox.find(link) or OUTBOX
        # Below that level, a row would be delivered before its commit. Above it, deleting a row that another relay
        # has taken would lock a gap against MySQL's writers.
        read_committed(link)

    def drain(self, link: Link) -> bool:
        """Deliver all that is there. False if Redis cannot be reached."""
        schemas, namespace = self.schemas, self.schemas.process.namespace
        if self._refreshes.are_pending(link):
            # Each read of a view depends on this name.
            if not schemas.invalidate(link, [ANY_WRITE]):
                return False
            self._refreshes.mark_delivered()
        while rows := outbox.take(link, self._table, namespace, _AT_ONCE):
            if outbox.is_read_only(link):
                raise ReadOnly("This database is read-only, as a replica is. A relay needs the primary.")
            layout, changes = schemas.current(link), Changes()
            for row in rows:
                changes.merge(self._changes(link, layout, row.version, row.payload))
            is_sent = commits.send(schemas, link, changes)
            if is_sent and schemas.generation != layout.generation:  # the schema has changed since
                is_sent = schemas.invalidate_all(link)
            if not is_sent:
                return False
            schemas.invalidate(link, schemas.run(link, schemas.filters.missed(layout.places, sent=True)))
            link.begin()
            outbox.remove(link, self._table, namespace, rows)
            link.commit()
            self.delivered += len(rows)
            if len(rows) < _AT_ONCE:
                break
        return True

    def _serve(self, link: Link) -> None:
        process = self.schemas.process
        self.prepare(link)
        while not process.closing.fired:
            self.drain(link)
            if link.finish is not None:
                link.finish()
            if self._has_warned:
                log.info("The relay works again.")
            self._failing_since, self._has_warned = None, False
            self.schemas.run(link, self._pause())

    def _pause(self) -> Steps[None]:
        # At random, so that relays do not fall into step and deliver the same rows.
        process = self.schemas.process
        yield Wait([process.closing], process.now() + self.interval * random.uniform(0.5, 1))

    def _changes(self, link: Link, layout: Layout, version: int, payload: str | bytes) -> Changes:
        try:
            if version != outbox.VERSION:
                raise ValueError(f"it has version {version}")
            message = json.loads(payload)
            return self._of_trigger(link, layout, message) if "table" in message else Changes.from_json(message)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            log.warning("A row of the outbox cannot be read (%r), so the whole cache is cleared.", error)
            return Changes([EVERYTHING])

    def _of_trigger(self, link: Link, layout: Layout, message: dict[str, Any]) -> Changes:
        name, home = message["table"].lower(), message.get("schema")
        if isinstance(layout, Outline):
            choice = Choice(self.schemas, link, None, layout)
            layout = choice.for_names([name]) if home is None else choice.for_table(home, name)
        table = layout.schema.tables.get(name)
        changes = Changes(homes=[home.lower()] if table and table.has_namesakes and home is not None else [])
        if table is None:
            layout.review_soon()
            changes.sweep(layout, Sweep())
            return changes
        for row in message.get("rows", [message]):
            old, new = ({k.lower(): v for k, v in row[key].items()} if key in row else None for key in ("old", "new"))
            if table.opaque or (old is None and new is None):
                changes.sweep(layout, Sweep((table,)))
            elif old is None:
                changes.inserted(layout, table, [new or {}])
            elif new is None:
                changes.deleted(layout, table, [old])
            elif changed := _changed(table, row, old, new):
                changes.updated(layout, table, [old], [new], changed)
        return changes


def _changed(table: Table, row: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    if "changed" in row:
        return {name.lower() for name in row["changed"]}
    # A fraction stands for a value that the trigger could not give.
    same = {name for name in old if name in new and old[name] == new[name] and not isinstance(old[name], float)}
    return table.columns.keys() - same - set(row.get("same", ())) or (set() if "same" in row else set(table.columns))
