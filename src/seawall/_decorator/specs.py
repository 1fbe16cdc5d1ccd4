"""Turning a decorated function and its options into a spec, and refusing what could give a wrong value."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from seawall._codec import definitions
from seawall._codec.records import qualified
from seawall._core.policy import Policy
from seawall._core.requests import BatchLoader, FunctionSpec
from seawall._decorator.signatures import Signature, signature_of
from seawall._keys.arguments import class_of, spell
from seawall._keys.contexts import Vary
from seawall._keys.names import Template
from seawall.errors import ConfigError, UnstableArgument


def label(function: Any) -> str:
    return f"{getattr(function, '__qualname__', type(function).__name__)}()"


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def is_in_class(function: Any) -> bool:
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>")


def receiver_of(target: Any, signature: Signature) -> str | None:
    """The name of the first parameter, if it makes the function a method. Elsewhere `cls` is an ordinary word."""
    first = next(iter(signature.names), None)
    is_method = isinstance(target, classmethod) or (is_in_class(target) and not isinstance(target, staticmethod))
    return first if first == "self" or (first == "cls" and is_method) else None


def make_spec(
    function: Callable[..., Any],
    signature: Signature,
    key: str | None,
    policy: Policy,
    ignore: Sequence[str],
    vary: Vary,
    receiver: str | None,
) -> FunctionSpec:
    owner, parameters = label(function), signature.names
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"{owner} is a generator, which can be read only once. Return a list.")
    if unknown := [name for name in ignore if name not in parameters]:
        raise ConfigError(f"ignore names {unknown[0]!r}, but the parameters of {owner} are: {', '.join(parameters)}.")
    if policy.background and ignore:
        raise ConfigError(
            f"{owner} cannot have both background=True and ignore=: the refresh would use {ignore[0]!r} after its "
            "caller has returned. Open what the load needs inside the function."
        )
    if key is None:
        if not hasattr(function, "__qualname__") or "<lambda>" in function.__qualname__ or inspect.ismethod(function):
            raise ConfigError(f'{owner} has no name of its own. Give it a key, as in cached("product:{{id}}", ...).')
        key = ":".join([qualified(function), *(f"{{{name}}}" for name in parameters if name not in ignore)])
    template = Template(key, parameters, owner)
    template.require_separators()
    for name in parameters:
        if (
            name == "self"
            and name == receiver
            and ("self" in template.fields or name not in {*template.parameters, *ignore})
        ):
            raise ConfigError(
                f"'self' of {owner} has no text that is the same in every process. Put what identifies it in the key, "
                'as in "user:{self.tenant}:{id}", or write ignore=["self"] if all instances give the same result.'
            )
        if name in template.parameters and name in ignore:
            raise ConfigError(f"{name!r} of {owner} is both in the key and in ignore. Keep one.")
        if name not in template.parameters and name not in ignore and name != receiver:
            raise ConfigError(
                f"The key {key!r} leaves out {name!r}, so calls of {owner} that differ in it would share a value. "
                f"Add {{{name}}} to the key, or write ignore=[{name!r}] if the result does not depend on it."
            )
    is_unkeyed_cls = receiver == "cls" and "cls" not in (*template.parameters, *ignore)
    apply = signature.compile_apply()
    load = function if signature.is_positional() else functools.partial(apply, function)
    return FunctionSpec(
        template,
        policy,
        functools.partial(signature.apply_sparingly, function) if hasattr(function, "__wrapped__") else load,
        apply,
        [Template(tag, parameters, owner) for tag in policy.tags],
        # Subclasses inherit the method, and may well give other results.
        None if receiver is None else _checked_class(owner) if is_unkeyed_cls else class_of,
        blocking=not is_async(function),
        declared_tags=policy.declared_tags(),
        vary=vary,
        code=definitions.of_function(function),
    )


def _checked_class(owner: str) -> Callable[[Any], type]:
    """For a function in a class's body, which a `staticmethod` above `cached` may yet make a plain one."""

    def checked(cls: Any) -> type:
        if not isinstance(cls, type):
            raise UnstableArgument(
                f"'cls' of {owner} is a {type(cls).__name__}, and no class, so calls that differ in it would share "
                "a value. Add {cls} to the key."
            )
        return cls

    return checked


def make_batch_loader(
    loader: Callable[..., Any], spec: FunctionSpec, signature: Signature, receiver: str | None
) -> BatchLoader:
    """The loader takes the items first, then by name those of the function's other parameters that it needs."""
    owner = label(loader)
    if is_async(loader) == spec.blocking:
        raise ConfigError(f"{owner} must be {'a plain def' if spec.blocking else 'async'}, like its function.")
    own = list(signature_of(loader).parameters)
    bound = receiver is not None and own[:1] == [receiver]
    shared = own[1 + bound :]
    varying = [name for name in signature.names if name in spec.template.parameters - {receiver, *shared}]
    if len(own) <= bound or len(varying) != 1 or not set(shared) <= set(signature.names):
        raise ConfigError(
            f"{owner} must take the list of items, and then each other parameter that is in the key, by its name. "
            f"The function's parameters are: {', '.join(signature.names)}."
        )
    position = signature.names.index(varying[0])
    places = {name: signature.names.index(name) for name in shared}
    fixed = [i for i, field in enumerate(spec.template.fields) if field.partition(".")[0] != varying[0]]

    def load(*arguments: Any) -> Any:
        return loader(*arguments[:bound], arguments[position], **{name: arguments[i] for name, i in places.items()})

    def others(arguments: tuple[Any, ...]) -> object:
        values = spec.template.values(arguments) if fixed else ()
        return receiver and class_of(arguments[0]), *(spell(values[i]) for i in fixed)

    return BatchLoader(owner, position, load, others)


class Registry:
    """The templates in use. Two functions with one template would answer each other's calls."""

    def __init__(self) -> None:
        self._owners: dict[tuple[str, int | str], Any] = {}

    def claim(self, spec: FunctionSpec, function: Any) -> None:
        first = self._owners.setdefault((spec.template.text, spec.policy.version), function)
        if not _is_same(first, function):
            name = _name(first)
            raise ConfigError(
                f"The key {spec.template.text!r} already belongs to {'another ' * (name == _name(function))}{name}, "
                "and two functions must not share values. Give each its own key, and a common tag to invalidate both."
            )


def _name(function: Any) -> str:
    inner = inspect.unwrap(function)
    return qualified(inner) if hasattr(inner, "__qualname__") else repr(inner)


def _is_same(first: Any, second: Any) -> bool:
    """Running a module again makes the same function anew. A factory or a decorator makes another one each time."""
    if first is second:
        return True
    one, other = inspect.unwrap(first), inspect.unwrap(second)
    if not (inspect.isfunction(one) and inspect.isfunction(other)) or one.__name__ == "<lambda>":
        return False
    # Only a function that a module has defined anew is expected to come in new wrappers.
    if (one is other or "<locals>" in one.__qualname__) and _wrapping(first) != _wrapping(second):
        return False
    return qualified(one) == qualified(other) and _captured(one) == _captured(other)


def _wrapping(layer: Any) -> list[int]:
    """Stands for the decorators around a function, and for the arguments that they were given."""
    parts: list[object] = []
    while (below := getattr(layer, "__wrapped__", None)) is not None:
        if inspect.isfunction(layer):
            held = inspect.getclosurevars(layer).nonlocals.values()
            parts += layer.__code__, layer.__defaults__, layer.__kwdefaults__, *(v for v in held if v is not below)
        else:
            parts.append(layer)
        layer = below
    return list(map(id, parts))


def _captured(function: Any) -> list[int]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [id(cell) for variable, cell in cells if variable != "__class__"]
