"""Matching the names of two networks, one of which may be inside a wrapper such as DDP."""

import collections
from collections.abc import Collection

_WRAPPERS = {"module", "model", "net", "network"}
_DEEPEST = 4
_LEAST_SHARE = 0.2  # of a network's tensors, under any prefix that is worth trying


class Ambiguous(ValueError):
    """Two ways to match the names are equally good."""


def matched(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Their name for each of our tensors that they have.

    One prefix is exchanged for another, so that the most names match. Only one of the two may be
    more than a wrapper's: otherwise "fc.weight" would match any "head.weight".
    """
    if all(name in theirs for name in ours) or all(name in ours for name in theirs):
        return {name: name for name in ours if name in theirs}
    options = []
    for old in _prefixes(ours):
        for new in _prefixes(theirs):
            if not (_own_words(old) and _own_words(new)):
                pairs = {x: new + x[len(old) :] for x in ours if x.startswith(old)}
                pairs = {name: other for name, other in pairs.items() if other in theirs}
                options.append(
                    ((len(pairs), -_own_words(old + new), -(old + new).count(".")), pairs)
                )
    best, pairs = max(options, key=lambda option: option[0])
    for score, other in options:
        if score == best and other != pairs:
            first, second = (next(iter(option.items())) for option in (pairs, other))
            raise Ambiguous(
                f"names that match the base's in two ways: {first[1]!r} as {first[0]!r}, or "
                f"{second[1]!r} as {second[0]!r}"
            )
    return pairs


def _prefixes(names: Collection[str]) -> list[str]:
    counts: collections.Counter[str] = collections.Counter()
    for name in names:
        words = name.split(".")[:-1][:_DEEPEST]
        counts.update(".".join(words[: depth + 1]) + "." for depth in range(len(words)))
    return ["", *(prefix for prefix, count in counts.items() if count >= _LEAST_SHARE * len(names))]


def _own_words(prefix: str) -> int:
    return sum(word not in _WRAPPERS for word in prefix.split(".")[:-1])
