"""400 for a malformed id, and 404 for a missing one."""

from typing import Annotated, TypeVar

from fastapi import HTTPException, Path

T = TypeVar("T")

LARGEST = 2**31 - 1  # of an INTEGER column
Id = Annotated[int, Path(ge=0, le=LARGEST)]


def found(thing: T | None) -> T:
    if thing is None:
        raise HTTPException(404)
    return thing
