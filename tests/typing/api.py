"""A user's code, which is only type-checked. Each `type: ignore` marks an error that the checker must find."""

from typing import assert_type

from seawall import Cache, Receipt

cache = Cache("memory://", namespace="types")


class Session: ...


@cache.cached("product:{id}", ttl="5m", tags=["all"])
def product(id: int) -> str | None:
    return None


@cache.cached(ttl=60, stale_ttl="1m")
async def listing(category: int, page: int = 1) -> list[str]:
    return []


@cache.cached("user:{id}", ttl=60, ignore=["session"])
def user(session: Session, id: int) -> str:
    return ""


@product.batch
def products(ids: list[int]) -> dict[int, str]:
    return {}


class Repo:
    tenant = "a"

    @cache.cached("row:{self.tenant}:{id}", ttl=60)
    def get(self, id: int) -> bytes:
        return b""

    @cache.cached(ttl=60, ignore=["self"])
    async def count(self, table: str) -> int:
        return 0

    @cache.cached(ttl=60)
    @classmethod
    def names(cls, prefix: str) -> list[str]:
        return []


async def use() -> None:
    assert_type(product(1), str | None)
    assert_type(product.key(1), str)
    assert_type(product.invalidate(id=1), Receipt)
    assert_type(product.many([1]), list[str | None])
    assert_type(products([1]), dict[int, str])
    assert_type(await listing(1, page=2), list[str])
    assert_type(await listing.invalidate(1), Receipt)
    assert_type(await listing.refresh(1), list[str])
    assert_type(user.invalidate(1), Receipt)
    assert_type(Repo().get(1), bytes)
    assert_type(Repo().get.invalidate(1), Receipt)
    assert_type(Repo.get(Repo(), 1), bytes)
    assert_type(await Repo().count("t"), int)
    assert_type(await Repo().count.invalidate("t"), Receipt)
    assert_type(Repo.names("a"), list[str])
    assert_type(Repo().names("a"), list[str])
    assert_type(cache.get_or_load("k", lambda: 1.5, ttl=1), float)
    assert_type(await cache.aget_or_load("k", lambda: listing(1), ttl=1), list[str])

    product("1")  # type: ignore[arg-type]
    product.invalidate()  # type: ignore[call-arg]
    user(1)  # type: ignore[call-arg,arg-type]
    Repo().get("1")  # type: ignore[arg-type]
    Repo().get.key("1")  # type: ignore[arg-type]
    cache.cached(ttl=1, stale_tll=1)  # type: ignore[call-overload]
