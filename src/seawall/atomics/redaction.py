"""Names and keys as messages show them. They often hold a session key or an API token, and messages end up in logs."""

import re

from seawall.ext.toolkit import digest

_SHORTEST_SECRET = 16
_LONG_PART = re.compile(rf"[^:]{{{_SHORTEST_SECRET},}}")
_WORDS = re.compile(r"(?:[a-z]{1,15}[-_./ ])+[a-z]{1,15}")


def redacted(name: str) -> str:
    """The name, with a short hash in place of each part between colons that could be a secret."""
    return _LONG_PART.sub(lambda part: part[0] if _WORDS.fullmatch(part[0]) else f"<{digest(part[0], 6)}>", name)


def redacted_key(key: bytes) -> str:
    """A Redis key from `key_prefix`. What comes before its braces is Seawall's own."""
    prefix, braces, rest = key.decode(errors="replace").partition("{}")
    return prefix + braces + redacted(rest)
