"""From terms to features, and which of those are shared or vary."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from torchbounds.data.formulas.syntax import Term

Product = tuple[tuple[str, str | None], ...]
"""One feature: the variables that it multiplies, each with its level if it is categorical."""
Categories = Mapping[str, Sequence[str] | None]


class Effects(NamedTuple):
    """Which features have a shared effect and which vary, each given by its position."""

    shared: list[int]  # those whose mean is fitted. The rest have mean 0
    blocks: list[list[list[int]]]  # at each level, outermost first, those that vary together

    @classmethod
    def of(
        cls, products: list[Product], shared: list[Product], blocks: list[list[list[Product]]]
    ) -> Self:
        def at(some: list[Product]) -> list[int]:
            return [products.index(product) for product in some]

        return cls(at(shared), [[at(block) for block in level if block] for level in blocks])

    @property
    def varying(self) -> list[int]:
        return sorted({at for level in self.blocks for block in level for at in block})

    def can_center(self, feature: int) -> bool:
        """Whether the intercept goes wherever the feature does, so that a shift changes nothing."""
        return all(0 in x for x in [self.shared, *itertools.chain(*self.blocks)] if feature in x)


def coded(terms: Sequence[Term], categories: Categories) -> Iterable[Product]:
    """R's rule: a factor loses its first level if the term without it is in the model already."""
    known = [set(term) for term in terms]
    has_constant = set() in known
    for at, term in enumerate(terms):
        choices: list[list[tuple[str, str | None]]] = []
        for name in term:
            rest, levels = set(term) - {name}, categories[name]
            covered = any(rest <= other for other in known[:at]) if rest else has_constant
            has_constant |= levels is not None and not rest
            choices.append([(name, x) for x in ([None] if levels is None else levels[covered:])])
        yield from (product[::-1] for product in itertools.product(*choices[::-1]))


def feature_name(product: Product) -> str:
    if product == (("intercept", None),):
        return "intercept (column)"
    parts = [name if level is None else f"{name}={level}" for name, level in product]
    return ":".join(parts) or "intercept"
