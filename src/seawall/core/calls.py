"""A cached function, and one call to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import TYPE_CHECKING, Any, Generic

from seawall.core.arguments import Intricate, fingerprint
from seawall.core.contexts import NO_CONTEXT, Vary
from seawall.core.copies import copy_if_data
from seawall.core.counts import Counts
from seawall.core.entry import Entry
from seawall.core.frames import Frame
from seawall.core.kinds import Unsupported
from seawall.core.names import HIDING, Template, bounded, digest, hidden, hidden_twins
from seawall.core.policy import Policy
from seawall.core.records import identity
from seawall.core.scope import Scope, tidy
from seawall.core.steps import Steps

if TYPE_CHECKING:
    from seawall.core.batches import Batch, BatchLoader
    from seawall.core.engine import Engine
    from seawall.core.flights import Flight
    from seawall.core.ports import Guard, Limit, Permit


ABSENT: Any = object()  # what a short cut returns when it has no answer

_MOST_VARIANTS = 1000


class Function:
    """What one process knows of a cached function: its index into the local tier, its counts and its guards."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        lookup: Callable[[Call], Steps[Any]],
        lookup_many: Callable[[Sequence[Call]], Steps[None]],
        limit: Limit | None,
    ) -> None:
        self.engine = engine
        self.name = name
        self.limit = limit
        self.guard: Guard | None = None
        # The way that its calls take when the index has no answer. A mode other than "on" puts its own in front.
        self.lookup = lookup
        self.lookup_many = lookup_many
        self.index: dict[Any, Entry] = {}  # by argument values, so that a local hit need not build a name
        self.counts = Counts()
        self.is_ordinary = False  # its last hit in Redis was one that `skim` could have confirmed
        # What stands in front of `lookup` says whether calls may pass it by, and is told the names of those that do.
        self.is_unsteered: Callable[[], bool] = lambda: False
        self.note_calls: Callable[[Iterable[str]], object] = list
        self.local_bytes = 0
        self.quiet_until = float("-inf")  # a source that is down fails for every key, and one line says so
        self.is_steered = False  # a switch is set, so not even the guard may answer ahead of `lookup`
        self.missed = False  # the last call missed in Redis, so the next goes straight for the fill lease
        self.callees: set[Function] = set()  # those that its loaders have missed in
        self.has_batched = False
        self.refreshes_inline = False  # its context turned out not to reach a background thread

    def is_tangled(self) -> bool:
        """Whether its loads may come to need its own keys through a batch, which holds all its keys until it ends."""
        reached, pending = set[Function](), [self]
        while pending:
            callees = pending.pop().callees - reached
            reached |= callees
            pending += callees
        return self in reached and any(function.has_batched for function in reached)


@dataclass(slots=True, eq=False)
class Recipe:
    """How to name and to load a call. It is the same in every process."""

    template: Template
    policy: Policy
    load: Callable[..., Any]  # takes every argument by position
    apply: Callable[..., Any]  # calls its first argument with the rest, as the function itself would be called
    tags: Sequence[Template] = ()
    receiver: Callable[[Any], Any] | None = None  # for methods: the class behind the first argument
    batch: BatchLoader | None = None
    blocking: bool = True
    qualifiers: tuple[Any, ...] = ()  # where recipes share an index: what follows the name in an alias
    on_fingerprint: Callable[[], object] = tuple  # told when an argument is not its own key
    # Part of the variant: once a deploy has added a tag, an entry that was stored without it must not be served.
    tagging: tuple[str, ...] = ()
    vary: Vary = NO_CONTEXT
    code: str = ""  # the digest of the function's own code
    variants: dict[tuple[type, ...], str] = field(default_factory=dict)

    def identify(self, arguments: tuple[Any, ...]) -> tuple[str, str, str]:
        """The name of a call, its spelling without escapes, and its variant."""
        template = self.template
        quick, types = template.sketch(*arguments)
        owner = () if self.receiver is None else (self.receiver(arguments[0]),)
        if quick is not None and (variant := self.variants.get(types + owner)) is not None:
            if template.may_hide(quick):
                quick = template.conceal(quick, arguments)
            return quick, quick, variant
        name, written, shape = template.render(template.values(arguments))
        parts = (
            template.text,
            self.policy.version,
            shape,
            self.code,
            self.vary.names,
            *map(identity, owner),
            *self.tagging,
        )
        variant = digest(repr(parts), 12)
        if quick is not None and len(self.variants) < _MOST_VARIANTS:
            self.variants[types + owner] = variant
        if template.hides(arguments):
            return hidden(template.prefix, name), hidden(template.prefix, written), variant
        return name, written, variant

    def alias(self, arguments: tuple[Any, ...], context: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """The key and the types under which the local hit looks the call up, if its arguments allow that."""
        values = self.template.values(arguments)
        if self.qualifiers:
            values = ((*values, *self.qualifiers),)
        try:
            keys = (*(values if self.qualifiers else map(fingerprint, values)), *map(fingerprint, context))
        except (Intricate, Unsupported):
            return None
        if not all(map(is_, keys, values)):
            self.on_fingerprint()
        types = tuple(map(type, values + context))
        if self.receiver is not None:
            keys += (self.receiver(arguments[0]),)
            if isinstance(arguments[0], Generic):
                self.on_fingerprint()  # its class alone does not tell `Repository[User]()` from `Repository[Order]()`
        return keys[0] if len(keys) == 1 else keys, types[0] if len(types) == 1 else types


class Call:
    """One caller's way to one value."""

    answered = False
    value: Any = None
    trusted = False  # the reader lease held when the call began
    offline = False  # Redis has failed this call, which will not wait for it again
    cut_off = False  # the same, and it will not even ask for the log
    is_absent = False  # Redis has just been read, and had nothing
    seen = b""  # the identity of a stored entry that was of no use
    held: Entry | None = None  # valid, but due for a refresh or expired within `stale_ttl`
    held_since = 0
    horizon = 0.0
    cutoff = float("-inf")  # entries that were loaded before this time are of no use to it
    entry: Entry | None = None  # what it was answered with
    is_local = False  # it was counted in a local entry's `hits`
    loaded = False  # its own load has returned
    waited = False  # for another process's load
    sampled = False  # the guard would have rejected it
    deadline = 0.0
    outer: Frame | None = None  # the load that depends on this call
    batches: dict[Any, Any] | None = None  # where its load gathers with others
    is_detached = False  # its caller has returned
    is_single = False  # not part of a `many`, so with nobody to merge with it uses the plain loader
    # What it has to let go of, however it ends.
    flight: Flight | None = None  # that it leads
    permit: Permit | None = None
    batch: Batch | None = None  # that it leads
    gave_way = 0  # how many loads that it waited for ended with their own caller's deadline
    context: tuple[Any, ...] = ()  # the values of the recipe's `vary`
    suffix = ""  # what they add to the name
    _tags: list[str] | None = None

    def __init__(self, function: Function, recipe: Recipe, arguments: tuple[Any, ...], scope: Scope | None) -> None:
        self.function = function
        self.engine = function.engine
        self.recipe = recipe
        self.arguments = arguments
        self.scope = scope
        self.blocking = recipe.blocking
        self.name, self._written, self.variant = recipe.identify(arguments)
        self.plain_name = self.name  # the same in every context
        if recipe.vary.names:
            self.context = recipe.vary.read()
            self.suffix = recipe.vary.suffix(self.context)
            self.name = bounded(self.name + self.suffix)
        self.key = self.variant + self.name
        if scope is not None and scope.running() is None:
            tidy()
        elif scope is not None and (outer := scope.dependent()) is not None:
            if outer.engine is self.engine:
                self.outer, self.horizon = outer, outer.horizon
                if outer.unvaried and self.context:
                    self._check_outer_key(outer)
            else:
                outer.spoiled = True
                if outer.engine.settings is not self.engine.settings:
                    outer.engine.warn_once(
                        f"foreign {function.name}",
                        f"A value is not cached, as its loader read {self.name!r} from another Cache, whose "
                        "invalidations would not reach it. Use one Cache, or read it `with untracked():`.",
                    )

    def _check_outer_key(self, outer: Frame) -> None:
        """A context that the outer loader has set itself is no input of that load. One that it was called in is."""
        for name, value in zip(self.recipe.vary.names, self.context, strict=True):
            if name in outer.unvaried and outer.unvaried[name] == value:
                outer.do_not_share(
                    f"It is built on {self.function.name[1:]!r}, which varies by {name!r}. Add {name!r} to its "
                    "own vary=, or leave it out of both."
                )

    def tags(self) -> list[str]:
        """The names, other than its own, that the call is known to depend on before it loads."""
        if self._tags is None:
            self._tags = [self.function.name]
            for tag in self.recipe.tags:
                self._tags.append(tag.fixed or tag.tag(self.arguments))
            if self.suffix:
                self._tags.append(self.plain_name)
            if self._written != self.plain_name:
                self._tags.append(self._written)  # so that a name written by hand, without escapes, reaches it
            for template in self.recipe.template, *self.recipe.tags:
                loose = "" if template.fixed else template.loose(self.arguments)
                if loose and loose != self.plain_name and loose not in self._tags:
                    self._tags.append(loose)
            if "#" in self.plain_name or self.recipe.tags:
                self._note_hidden()
            if prefixes := self.engine.hiding:
                self._tags += hidden_twins(prefixes, [self.plain_name, *self._tags])
        return self._tags

    def add_tags(self, names: Sequence[str]) -> None:
        self.tags().extend([*names, *hidden_twins(self.engine.hiding, names)])

    def _note_hidden(self) -> None:
        assert self._tags is not None
        for template in self.recipe.template, *self.recipe.tags:
            if not template.fixed and template.hides(self.arguments):
                self._tags.append(HIDING + template.prefix)
                self.engine.learn_hiding([template.prefix])

    def detached(self) -> Call:
        """A twin that is part of no caller's context, and keeps its arguments if the caller goes on to change them."""
        bound = self.recipe.receiver is not None
        arguments = (*self.arguments[:bound], *map(copy_if_data, self.arguments[bound:]))
        twin = Call(self.function, self.recipe, arguments, None)
        twin.name, twin.variant, twin.key, twin.is_detached = self.name, self.variant, self.key, True
        twin.trusted, twin.offline, twin.deadline = self.trusted, self.offline, self.deadline
        twin.held, twin.held_since, twin.seen = self.held, self.held_since, self.seen
        twin.plain_name, twin.context, twin.suffix, twin._tags = self.plain_name, self.context, self.suffix, self._tags
        return twin

    def has_drifted(self) -> bool:
        """Whether another task or thread has changed an argument or a context, so a load would not be our key's."""
        name, _, variant = self.recipe.identify(self.arguments)
        return name != self.plain_name or variant != self.variant or not self.recipe.vary.is_current(self.suffix)

    def hold(self, entry: Entry, since: int) -> None:
        """Keep an entry that is due for a refresh, to serve if that takes time or fails."""
        self.held, self.held_since = entry, since

    def answer(self, value: Any, entry: Entry) -> None:
        self.answered, self.value, self.entry = True, value, entry
        if self.outer is not None:
            self.outer.inherit(entry)
            if not self.trusted:
                self.outer.verified = min(self.outer.verified, self.engine.reader.verified_at(entry))

    def answer_unkept(self, value: Any, *, spoils: bool) -> None:
        """Answer with a value that has no entry."""
        self.answered, self.value = True, value
        if spoils and self.outer is not None:
            self.outer.spoiled = True

    def leave_trace(self) -> None:
        """Make the outer load depend on this call, which gave it no stamps to inherit."""
        if self.outer is not None:
            self.outer.late.update((self.name, *self.tags()))
