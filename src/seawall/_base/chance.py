"""Random numbers, for jitter and for backoff."""

import random

# A private generator, so that we neither use up nor depend on the application's seeded one.
chance = random.Random()


def backoff(attempt: int, base: float, cap: float) -> float:
    delay = min(base * 2.0 ** min(attempt, 32), cap)
    return delay + chance.random() * delay / 2
