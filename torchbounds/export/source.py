"""Building a program's text: named constants, with every digit, above the lines that use them."""

import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from torchbounds.export.parts import (
    LARGEST_DENSE,
    CannotExpress,
    Part,
    as_dense,
    gaussian_components,
    is_thin,
)

WIDTH = 96


@dataclasses.dataclass(frozen=True)
class Law:
    """A probability distribution in a target's code, as `Name(arguments)` where it can be.

    In a dialect's table `code` is a template, whose fields `Source` fills in:

        {scale}        any of the prior's values, as a named constant
        {full_scale}   the same, repeated to the weights' shape if all the weights share it
        {unit_scales}  the same, under a name that sets it apart from the centred prior's
        {size}, {tasks}, {features}    the number of weights, and a hierarchy's two axes
        {kind}         vector or matrix, whichever θ is
        {components}   a mixture's, separated by commas
        {zero}         a constant 0, which gives a distribution its dtype
        {wrapped}      the torch distribution inside a `Wrapped` prior

    Attributes:
        steps: For more fields, the statement that defines each one as {name}.
        definitions: The functions and classes that the code needs.
        remark: A comment to put above it.
        is_joint: Whether one draw is a whole vector, where it is otherwise one number.
        is_positive: Whether Stan must cut it off at 0.
        is_transposed: Whether it is of (features, tasks), and not of (tasks, features).
    """

    code: str
    steps: Mapping[str, str] = dataclasses.field(default_factory=dict)
    definitions: tuple[str, ...] = ()
    remark: str = ""
    is_joint: bool = False
    is_positive: bool = False
    is_transposed: bool = False

    @property
    def name(self) -> str:
        return self.code.partition("(")[0]

    @property
    def arguments(self) -> str:
        return self.code.partition("(")[2].removesuffix(")")


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How one target spells things. `dialects.py` has them all.

    Attributes:
        declare: Gives the statement that defines a named array.
        priors: The distribution of θ, by family.
        units: The distributions of a non-centred model's variables, which have unit scale.
        likelihoods: The distribution of a row's target, given {eta}, its linear predictor.
        refusals: By family, why the target cannot express it.
        full: A {value} that is one number, repeated to a {shape} of so many {sizes}.
        full_rows: A {value} that is one row, repeated {size} times.
        log_density: That of the distribution {name}({arguments}) at a {value}.
        log_mixture: That of a mixture, from its {weights} and its components' log densities.
        sums_log_densities: Whether that of a vector is one number, even for independent entries.
        times, matrix_times: The products of two vectors entry by entry, and of a matrix with one.
        total, squared_norm, hypot: Those functions of vectors.
        math: What stands before a function such as `log`.
        sum_by_group: Adds up {values} within each of {count} {groups}.
        imports, module: Python's first lines, and the module that has `sample`.
        from_numpy: Turns a NumPy array into the library's.
    """

    declare: Callable[[str, np.ndarray], str]
    priors: Mapping[str, Law] = dataclasses.field(default_factory=dict)
    units: Mapping[str, Law] = dataclasses.field(default_factory=dict)
    likelihoods: Mapping[str, str] = dataclasses.field(default_factory=dict)
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)
    full: str = ""
    full_rows: str = ""
    log_density: str = "{name}({arguments}).log_prob({value})"
    log_mixture: str = ""
    sums_log_densities: bool = False
    times: str = " * "
    matrix_times: str = "{vector} @ {matrix}.T"
    total: str = "{}.sum(-1)"
    squared_norm: str = "(({}) ** 2).sum(-1)"
    hypot: str = "(({}) ** 2 + {}**2) ** 0.5"
    math: str = ""
    sum_by_group: str = ""
    imports: str = ""
    module: str = ""
    from_numpy: str = "{}"


def nested(value: np.ndarray, opening: str = "[", closing: str = "]") -> str:
    """An array as nested lists, with every digit."""
    if not value.ndim:
        return repr(value.item())
    items = (
        map(repr, value.tolist())
        if value.ndim == 1
        else (nested(x, opening, closing) for x in value)
    )
    return opening + ", ".join(items) + closing


def wrapped(line: str, indent: str = "    ") -> str:
    """A long line of numbers, broken where a bracket is open."""
    if len(line) <= WIDTH:
        return line
    cut = next(at for at in range(line.index("="), len(line)) if line[at] in "([{") + 1
    lines = textwrap.wrap(
        line[cut:], WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return "\n".join([line[:cut], *lines])


def indented(lines: Iterable[str], indent: str) -> str:
    return "\n".join(indent + line for text in lines for line in text.split("\n"))


class Source:
    """The top of a program. Asking for a prior's code adds whatever that code needs defined."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.definitions: list[str] = []
        self.lines: list[str] = []
        self.names: list[str] = []

    def fresh(self, name: str) -> str:
        """The name, with a number after it if it has been used."""
        count = self.names.count(name)
        self.names.append(name)
        return f"{name}_{count + 1}" if count else name

    def constant(self, name: str, value: np.ndarray | float) -> str:
        name = self.fresh(name)
        self.lines.append(self.dialect.declare(name, np.asarray(value)))
        return name

    def derived(self, name: str, expression: str) -> str:
        name = self.fresh(name)
        self.lines.append(f"{name} = {expression}")
        return name

    def define(self, *texts: str) -> None:
        self.definitions += [text for text in texts if text not in self.definitions]

    def python(self, imports: str, ending: str) -> str:
        body = "\n".join(self.lines) + "\n" * (3 if ending.startswith(("def ", "class ")) else 1)
        gap = "\n\n\n" if self.definitions else "\n\n"
        return gap.join([imports, *self.definitions, body + ending])

    def has_law_for(self, part: Part) -> bool:
        return self._as_in_the_table(part).family in self.dialect.priors

    def prior(self, part: Part) -> Law:
        """The distribution of θ."""
        self._require_density(part)
        return self._filled(self.dialect.priors, self._as_in_the_table(part))

    def unit(self, part: Part) -> Law:
        """The distribution of a non-centred model's variable."""
        return self._filled(self.dialect.units, part)

    def log_density(self, part: Part, value: str) -> str:
        """The prior's log density at `value`. Unlike `prior`, this works for any mixture."""
        if part.family != "mixture":
            law = self.prior(part)
            code = self.log_prob(law, f"{value}.T" if law.is_transposed else value)
            return code if self.dialect.sums_log_densities else f"{code}.sum()"
        self._require_density(part)
        terms = ",\n  ".join(self.log_density(component, value) for component in part.components)
        weights = self.constant("weights", part.values["weights"])
        return self.dialect.log_mixture.format(weights=weights, terms=terms)

    def log_prob(self, law: Law, value: str) -> str:
        if law.code.isidentifier():  # a Python variable that holds the distribution
            return f"{law.code}.log_prob({value})"
        code = self.dialect.log_density.format(name=law.name, arguments=law.arguments, value=value)
        return code.replace(" | )", ")")  # Stan's std_normal has no arguments.

    def _require_density(self, part: Part) -> None:
        for component in part.components:
            if component.family in self.dialect.refusals:
                raise CannotExpress(self.dialect.refusals[component.family])
            if not component.has_density:
                raise CannotExpress("a component of the mixture has no density in closed form")

    def _as_in_the_table(self, part: Part) -> Part:
        """The same prior, under the most specific entry that the dialect has for it."""
        priors = self.dialect.priors
        if part.family == "low-rank-gaussian":
            # The libraries' own low-rank forms divide by the scale, which fails if it is tiny.
            if part.family not in priors or (is_thin(part) and part.size <= LARGEST_DENSE):
                return as_dense(part)
        elif part.family == "hierarchical":
            if part.values["scales"].ndim > 1 and "hierarchical per feature" in priors:
                return dataclasses.replace(part, family="hierarchical per feature")
        elif "mixture of gaussians" in priors and (stacked := gaussian_components(part)):
            return Part("mixture of gaussians", part.shape, part.values | stacked)
        return part

    def _filled(self, table: Mapping[str, Law], part: Part) -> Law:
        if part.family not in table:
            reason = self.dialect.refusals.get(part.family)
            raise CannotExpress(reason) if reason else part.unknown()
        law, codes = table[part.family], dict[str, str]()
        self.define(*law.definitions)
        self.lines += [f"# {law.remark}"] if law.remark else []

        def fill(template: str, **given: str) -> str:
            for field in re.findall(r"{(\w+)}", template):
                if field in law.steps and field not in codes:
                    codes[field] = self.fresh(field)
                    self.lines.append(fill(law.steps[field], name=codes[field]))
                elif field not in codes | given:
                    codes[field] = self._field(field, part)
            return template.format_map(codes | given)

        return dataclasses.replace(law, code=fill(law.code))

    def _field(self, field: str, part: Part) -> str:
        layout = {
            "shape": part.shape,
            "sizes": ", ".join(map(str, part.shape)),
            "size": part.size,
            "tasks": part.shape[0],
            "features": part.shape[-1],
            "kind": "vector" if len(part.shape) == 1 else "matrix",
        }
        if field in layout:
            return str(layout[field])
        if field == "zero":
            return field if field in self.names else self.constant(field, 0.0)
        if field == "components":
            return ", ".join(self.derived("part", self.prior(x).code) for x in part.components)
        if field == "wrapped":
            return self._torch_distribution(part.distribution or {})
        name = field.removeprefix("full_")
        key = name.removeprefix("unit_")
        value, full = part.values[key], self.dialect.full
        is_shared = value.ndim == 0
        if part.family == "scale-mixture":  # The targets want its components on the last axis.
            value = (value / value.sum(0) if key == "weights" else value).T
            is_shared, full = value.ndim == 1, self.dialect.full_rows
        constant = self.constant(name, value)
        return full.format(value=constant, **layout) if is_shared and name != field else constant

    def _torch_distribution(self, description: dict[str, Any]) -> str:
        arguments = [
            f"{name}={self._torch_distribution(value)}"
            if isinstance(value, dict)
            else f"{name}={self.constant(f'unit_{name}', np.array(value))}"
            for name, value in description.items()
            if name != "name"
        ]
        return f"dist.{description['name']}({', '.join(arguments)})"
