"""Atomics and Redis's own structures change without an invalidation, so a load that reads one is not stored."""

from seawall.ext import running_load


def note_read(what: str) -> None:
    if (load := running_load()) is not None:
        load.do_not_share(
            f"Its loader used {what}, whose answer may differ the next time. Use that outside the loader, or "
            "`with untracked():` if the result does not depend on it or may be as old as its ttl."
        )
