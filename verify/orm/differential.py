"""Random queries and writes, where every cached answer has to equal the uncached one.

A world is an ORM on a schema. It makes up a query from a seed, and a write from a random source. Both draw on the
same few values of each column, so that they often meet.
"""

import random
from collections import Counter

QUERIES = 60  # in use at a time; they are replaced one by one


class Abort(Exception):
    """Rolls a transaction back."""


def play(world, operations, seed):
    """Returns counts of what happened. Raises AssertionError at the first wrong answer."""
    chance, counts = random.Random(seed), Counter()
    queries = [chance.getrandbits(48) for _ in range(QUERIES)]

    def check(query, session=None):
        before = world.loads
        answer = world.ask(query, session)
        counts["reads"] += 1
        counts["hits"] += world.loads == before
        expected = world.ask_plain(query, session)
        assert answer == expected, f"seed {seed}, query {query}, after {dict(counts)}: {answer} != {expected}"

    def transact(session):
        for _ in range(chance.choice([1, 1, 1, 2, 3])):
            counts["writes"] += 1
            if chance.random() < 0.15:
                try:
                    with world.savepoint(session):
                        world.write(session, chance)
                        if chance.random() < 0.5:
                            raise Abort
                except (Abort, *world.refusals):
                    pass
            else:
                world.write(session, chance)
            if chance.random() < 0.2:
                check(query := chance.choice(queries), session)  # its own writes
                world.elsewhere(check, query)  # and nobody else's
        if chance.random() < 0.1:
            raise Abort

    while counts["reads"] + counts["writes"] < operations:
        if chance.random() < 0.93:
            check(chance.choice(queries))
            continue
        queries[chance.randrange(QUERIES)] = chance.getrandbits(48)
        try:
            world.transaction(transact, chance)
            counts["commits"] += 1
        except (Abort, *world.refusals):
            counts["rollbacks"] += 1
    return counts


def variants(values):
    """A column's values, with some that only a lenient comparison finds equal."""
    texts = [value for value in values if isinstance(value, str) and len(value) < 15]
    return [*values, *values, *(text.upper() for text in texts[:2]), *(text + " " for text in texts[:1])]
