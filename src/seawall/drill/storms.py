"""The storms. Times are shares of a run's length, so that a drill can be short or long."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random
from typing import Literal

from seawall.drill.database import CONNECTIONS, PRODUCTS


@dataclass(frozen=True, slots=True)
class Storm:
    name: str
    title: str
    story: str
    defence: str
    keys: int  # the products in demand, all cached at the start
    scales: bool = False  # `keys` is for each second of the run, so that their reloads keep one rate
    query_time: float = 0.01
    ttl: float = 100.0
    window: tuple[float, float] | None = None  # when the junk comes, or Redis is in trouble
    junk: float = 0.0  # the share of requests, within the window, for ids that do not exist
    redis: Literal["well", "dead", "slow"] = "well"  # within the window
    invalidations: float = 0.0  # a second, of a product in demand
    jitter: float | None = None

    @property
    def capacity(self) -> float:
        """The queries that the database can answer in a second."""
        return CONNECTIONS / self.query_time

    def demand(self, seconds: float) -> range:
        return range(min(round(self.keys * seconds), PRODUCTS) if self.scales else self.keys)

    def pick(self, demand: range, progress: float, chance: Random) -> int:
        if self.window and self.window[0] <= progress < self.window[1] and chance.random() < self.junk:
            return chance.randrange(PRODUCTS, 10**12)
        return chance.choice(demand)


STORMS = {
    storm.name: storm
    for storm in (
        Storm(
            "penetration",
            "Penetration: ids that do not exist",
            "For a while, four requests in five ask for a random id that no row has.",
            "A Bloom filter, passed as guard=, answers them in the process.",
            keys=50,
            window=(0.25, 0.7),
            junk=0.8,
        ),
        Storm(
            "breakdown",
            "Breakdown: a hot key expires",
            "Every request asks for one value. Its query takes 200 ms, and it lives for a third of the run.",
            "One caller refreshes it before it expires. That is the default.",
            keys=1,
            query_time=0.2,
            ttl=1 / 3,
        ),
        Storm(
            "avalanche",
            "Avalanche: many keys expire together",
            "All the values in demand were cached at the same moment, with the same time to live.",
            "Jitter spreads them out: here jitter=0.7, since they live for seconds and not minutes.",
            keys=200,
            scales=True,
            ttl=0.7,
            jitter=0.7,
        ),
        Storm(
            "outage",
            "Avalanche: Redis dies",
            "Redis is killed while 50 values are in demand, and comes back empty.",
            "The process serves what it loaded in the last second, and shares its loads. That is the default.",
            keys=50,
            window=(0.25, 0.7),
            redis="dead",
        ),
        Storm(
            "slow",
            "Avalanche: Redis is slow",
            "Redis stands still for 700 ms at a time, while 50 values are in demand.",
            "After two late replies the process goes on as if Redis were dead. That is the default.",
            keys=50,
            window=(0.25, 0.7),
            redis="slow",
        ),
        Storm(
            "churn",
            "Breakdown: a hot key keeps changing",
            "Every request asks for one value. Its query takes 200 ms, and it is invalidated ten times a second.",
            "Callers share the first load that begins after they arrive. That is the default.",
            keys=1,
            query_time=0.2,
            invalidations=10,
        ),
    )
}
