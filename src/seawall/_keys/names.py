"""Names, and the templates that make them from a call's arguments."""

from __future__ import annotations

import re
from base64 import urlsafe_b64encode
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from keyword import iskeyword
from string import Formatter
from typing import Any

from seawall._codec.advice import advice_for
from seawall._codec.kinds import Unsupported
from seawall._codec.records import qualified
from seawall._keys.arguments import MAX_NESTING, MAX_PARTS, SIMPLE, Intricate, holds_secret, loosely, spell
from seawall._keys.secrets import secret_fields, sounds_secret
from seawall.errors import ConfigError, UnstableArgument

MAX_LENGTH = 200
KEPT_PREFIX = 150
VARIANT = 16  # characters; an entry's key is its variant and then its name

# Names that start with this stand for a whole function or for the namespace. Every process hears of their invalidation.
INTERNAL = "\x00"
EVERYTHING = INTERNAL
# A name that starts with this is a message to every process. Nothing depends on it.
NOTICE = INTERNAL * 2
# A name that starts with this has holders but no key in Redis, as it stands for copies of data that is kept elsewhere.
UNSTORED = "\x01"
# An entry with a hidden name depends on this and its prefix. Taking that stamp shows the prefix to every writer.
HIDING = INTERNAL + "\x01"

Sketch = Callable[..., tuple[str | None, tuple[type, ...]]]

# Every call that misses the local tier needs its name, so the common case is generated for each template.
_SKETCH = f"""\
def sketch({{parameters}}):
    try:
        {{pick}}
        _sw_types = ({{types}})
        if _sw_simple(_sw_types):
            _sw_name = _sw_format % ({{values}})
            if _sw_len(_sw_name) <= {MAX_LENGTH} and _sw_name >= "\\2"{{unescaped}}:
                if _sw_name.isascii() or _sw_encodes(_sw_name):
                    return _sw_name, _sw_types
    except _sw_errors:
        pass
    return None, ()
"""

_FIELD = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_SEPARATOR = re.compile(r"[^\w%]|_")


def digest(text: str, size: int) -> str:
    return urlsafe_b64encode(blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()).decode()


def bounded(text: str) -> str:
    """The name for `text`: itself, unless it is too long, is no valid Unicode or would pass for an internal name."""
    if len(text) <= MAX_LENGTH and not text.startswith((INTERNAL, UNSTORED)) and (text.isascii() or _encodes(text)):
        return text
    return f"{text[:KEPT_PREFIX].lstrip(INTERNAL + UNSTORED).encode(errors='replace').decode()}#{digest(text, 24)}"


def hidden(prefix: str, name: str) -> str:
    """What stands for a name that would show a secret: its template's first literal text, and a hash of it."""
    return f"{prefix}#{digest(name, 24)}"


def hidden_twins(prefixes: Iterable[str], names: Iterable[str]) -> list[str]:
    """The hidden names that these may mean, if they were written by hand. `prefixes` are those of such templates."""
    return [
        hidden(prefix, name)
        for prefix in prefixes
        for name in names
        if name.startswith(prefix) and not name.startswith((INTERNAL, f"{prefix}#"))
    ]


def _encodes(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def function_name(template: str) -> str:
    return INTERNAL + bounded(template)


def checked(names: Iterable[object], where: str) -> list[str]:
    """Names as the user gave them, made ready for use."""
    if isinstance(names, str | bytes):
        raise ConfigError(f"{where} takes a list of names, not a bare string. Write [{names!r}].")
    result = []
    for name in names:
        if not isinstance(name, str):
            hint = "Put a * before it." if isinstance(name, list | tuple | set) else 'Write one like "product:42".'
            raise TypeError(f"{where} takes names as text, not {type(name).__name__}. {hint}")
        result.append(bounded(str.__str__(name)))
    return result


class Template:
    """Text with fields such as `{id}` or `{self.tenant}`, bound to the parameters of one function."""

    def __init__(self, text: str, parameters: Sequence[str], owner: str) -> None:
        self.text = text
        self._owner = owner
        self.literals, self.fields = parse(text)
        self.parameters = {field.partition(".")[0] for field in self.fields}
        if unknown := sorted(self.parameters.difference(parameters)):
            raise ConfigError(
                f"The template {text!r} uses {{{unknown[0]}}}, but the parameters of {owner} are: "
                f"{', '.join(parameters) or 'none'}."
            )
        self.fixed = None if self.fields else bounded(self.literals[0])  # the name, if every call has the same
        self._format = "%s".join(literal.replace("%", "%%") for literal in self.literals)
        # A field never contains the first separator that follows it, so a name can be read in one way only.
        self._separators = [found[0] if (found := _SEPARATOR.search(s)) else "" for s in self.literals[1:-1]]
        # Given the arguments: the name if it needs neither escaping nor shortening, and the fields' types.
        self.sketch = self._compile_sketch(parameters, self.fields)
        positions = [f"v{i}" for i in range(len(self.fields))]
        self._sketch_values = self._compile_sketch(positions, positions)
        self.prefix = bounded(self.literals[0][:KEPT_PREFIX])
        self.is_secret = any(sounds_secret(part) for field in self.fields for part in field.split("."))
        # For each attribute on the way to a field: what has it, and its name.
        steps = [field.rsplit(".", n) for field in self.fields for n in range(1, field.count(".") + 1)]
        self._attributes = [(eval(f"lambda {','.join(parameters)}: {step[0]}"), step[1]) for step in steps]  # noqa: S307
        self._may_hide_simple = self.is_secret or bool(steps)
        picks = "".join(f"{field}," for field in self.fields)
        self._pick: Callable[..., tuple[Any, ...]] = eval(f"lambda {','.join(parameters)}: ({picks})")  # noqa: S307

    def require_separators(self) -> None:
        if "" in self._separators:
            first, second = self.fields[self._separators.index("") :][:2]
            raise ConfigError(
                f"In the template {self.text!r}, nothing shows where {{{first}}} ends. "
                f'Put punctuation between the fields: "{{{first}}}:{{{second}}}".'
            )

    def values(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            return self._pick(*arguments)
        except AttributeError as error:
            raise UnstableArgument(f"The template {self.text!r} of {self._owner} cannot be filled: {error}.") from error

    def hides(self, arguments: tuple[Any, ...]) -> bool:
        """Whether the name for these arguments would show a secret."""
        if self.is_secret or any(name in secret_fields(get(*arguments)) for get, name in self._attributes):
            return True
        return any(map(holds_secret, self.values(arguments)))

    def may_hide(self, quick: str) -> bool:
        """False if a name from `sketch` is sure to show no secret."""
        return self._may_hide_simple or "://" in quick

    def conceal(self, name: str, arguments: tuple[Any, ...]) -> str:
        return hidden(self.prefix, name) if name and self.hides(arguments) else name

    def quick(self, values: tuple[Any, ...]) -> str | None:
        """The name that `sketch` gives, for the fields' values."""
        return self._sketch_values(*values)[0]

    def _compile_sketch(self, parameters: Sequence[str], fields: Sequence[str]) -> Sketch:
        values = [f"_sw_v{i}" for i in range(len(fields))]
        marks = {"%", *self._separators} - {""} if self._separators else ()
        source = _SKETCH.format(
            parameters=",".join(parameters),
            pick="; ".join(f"{value} = {field}" for value, field in zip(values, fields, strict=True)),
            types="".join(f"_sw_type({value})," for value in values),
            values="".join(f"{value}," for value in values),
            unescaped="".join(f" and _sw_name.count({m!r}) == {''.join(self.literals).count(m)}" for m in marks),
        )
        scope = {"_sw_format": self._format, "_sw_simple": SIMPLE.issuperset, "_sw_encodes": _encodes}
        scope |= {"_sw_type": type, "_sw_len": len, "_sw_errors": (AttributeError, ValueError)}
        exec(source, scope)  # noqa: S102
        return scope["sketch"]  # type: ignore[return-value]

    def render(self, values: tuple[Any, ...]) -> tuple[str, str, str]:
        """Return the name, the name as someone would write it without escaping, and what tells its variants apart."""
        spelt = [self._spell(field, value) for field, value in zip(self.fields, values, strict=True)]
        texts = [text for text, _ in spelt]
        escaped = [_escape(text, mark) for text, mark in zip(texts, self._separators, strict=False)]
        whole = self._format % (*escaped, *texts[len(escaped) :])
        name = bounded(whole)
        # An argument could spell out another's shortened name, so being shortened is part of the variant.
        shape = repr([detail for _, detail in spelt]) + ("" if name == whole else "#")
        return name, bounded(self._format % tuple(texts)), shape

    def tag(self, arguments: tuple[Any, ...]) -> str:
        """A tag is not escaped: two that read the same only share their invalidations."""
        return self.conceal(self.sketch(*arguments)[0] or self.render(self.values(arguments))[1], arguments)

    def loose(self, arguments: tuple[Any, ...]) -> str:
        """The tag that calls with equal arguments share. It is empty if these have only one spelling."""
        values = self.values(arguments)
        if SIMPLE.issuperset(map(type, values)):
            return ""
        return self.conceal(bounded(self._format % tuple(map(loosely, values))), arguments)

    def _spell(self, field: str, value: object) -> tuple[str, str]:
        parameter, advice = field.partition(".")[0], None
        try:
            return spell(value)
        except Unsupported as unsupported:
            problem = f"holds a {qualified(type(unsupported.value))}, which has no text that is the same everywhere"
            advice = advice_for(unsupported.value)
        except Intricate:
            problem = f"is nested more than {MAX_NESTING} deep or has more than {MAX_PARTS:,} parts"
        advice = advice or (
            f"If the result does not depend on it, add ignore=[{parameter!r}]. Otherwise pass an int or str, or put "
            f"what identifies it in the key, as in {{{field}.id}}."
        )
        raise UnstableArgument(f"The argument {field!r} of {self._owner} {problem}. {advice}")


def _escape(text: str, mark: str) -> str:
    text = text.replace("%", "%25")
    return text.replace(mark, "".join(f"%{byte:02X}" for byte in mark.encode())) if mark else text


def parse(template: object) -> tuple[list[str], list[str]]:
    """Split a template into its fields and the literal text before, between and after them."""
    if not isinstance(template, str) or not template:
        raise ConfigError(f'A template is text such as "product:{{id}}", not {template!r}.')
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as error:
        raise ConfigError(f"The template {template!r} is malformed ({error}). Double a brace to write it.") from None
    literals, fields = [""], []
    for literal, field, spec, conversion in pieces:
        literals[-1] += literal
        if field is None:
            continue
        if spec or conversion or not _FIELD.fullmatch(field) or any(map(iskeyword, field.split("."))):
            raise ConfigError(
                f"In the template {template!r}, each field must be a parameter or an attribute of one, "
                "such as {id} or {user.id}, with no index or format."
            )
        fields.append(field)
        literals.append("")
    return literals, fields
