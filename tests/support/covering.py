"""Pairwise covering arrays: few rows, among which any two values of two axes meet."""

import itertools
import random


def pairs_of(row):
    """A pair is two (axis, value), in the order of the axes' names."""
    return set(itertools.combinations(sorted(row.items()), 2))


def every_pair(axes):
    values = sorted((axis, value) for axis in axes for value in axes[axis])
    return {(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]}


def covering(axes, wanted, allowed, seed, slow=()):
    """Rows that hold each of the `wanted` pairs, and no pair that is not `allowed`.

    A `slow` value is taken only where it adds a pair.
    """
    draw, left, rows = random.Random(seed), set(wanted), []

    def completed(row):
        for axis in draw.sample(sorted(axes.keys() - row.keys()), len(axes) - len(row)):
            gains = {}
            for value in draw.sample(axes[axis], len(axes[axis])):
                new = {tuple(sorted([(axis, value), other])) for other in row.items()}
                if new <= allowed:
                    gains[value] = len(new & left) - (value in slow) / 2
            if not gains:
                return None
            row[axis] = max(gains, key=gains.get)
        return {axis: row[axis] for axis in axes}

    # Pairs of the longest axes first, since each of those needs a row of its own.
    for pair in sorted(wanted, key=lambda p: (-len(axes[p[0][0]]) * len(axes[p[1][0]]), p)):
        if pair in left:
            tries = filter(None, (completed(dict(pair)) for _ in range(1000)))
            rows.append(max(itertools.islice(tries, 3), key=lambda r: len(pairs_of(r) & left)))
            left -= pairs_of(rows[-1])
    return rows
