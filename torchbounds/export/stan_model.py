"""A non-centred prior, the noise and the likelihood as the blocks of a Stan program."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from torchbounds.export import stan_code
from torchbounds.export.noncentered import SWITCH_MODE, NonCentered
from torchbounds.export.parts import Part, with_density
from torchbounds.export.python_model import SWITCHING, WIDENING
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Source, indented

_BLOCKS = (
    *("functions", "data", "transformed data", "parameters", "transformed parameters"),
    *("model", "generated quantities"),
)
_LIKELIHOODS = {
    "linear": ("real", "normal_lpdf(y[i] | {eta}, {noise})"),
    "logistic": ("int<lower=0, upper=1>", "bernoulli_logit_lpmf(y[i] | {eta})"),
    "binomial": ("int<lower=0>", "binomial_logit_lpmf(y[i] | trials[i], {eta})"),
    "poisson": ("int<lower=0>", "poisson_log_lpmf(y[i] | {eta})"),
    "softmax": ("int<lower=1>", "categorical_logit_lpmf(y[i] | ({eta})')"),
}
_EXPOSURE = {
    "offsets": "vector[N] offsets;  // their sum",
    "trials": "array[N] int<lower=0> trials;  // of which y are successes",
    "weight": "vector<lower=0>[N] weight;  // leave out the rows where it is 0",
    "standard_error": "vector<lower=0>[N] standard_error;",
}


class _Weights(NamedTuple):
    """Task t's weights. Where `free` is given, they are that instead if the task falls back."""

    fitted: str
    free: str | None = None
    log_odds: str = ""  # the name of each group's, of falling back


class Program:
    """Collects each block's lines. Every name passes through `source`, which may prefix it.

    Args:
        tasks: Their number, or None for one task, whose variables have no index.
    """

    def __init__(self, source: Source, tasks: str | None = None) -> None:
        self.source, self.tasks = source, tasks
        self.blocks: dict[str, list[str]] = defaultdict(list)
        self.at, self.loop = ("[t]", f"for (t in 1:{tasks})\n  ") if tasks else ("", "")

    def text(self) -> str:
        own = {"functions": self.source.definitions, "transformed data": self.source.lines}
        return "\n".join(
            f"{name} {{\n{indented(lines, '  ')}\n}}"
            for name in _BLOCKS
            if (lines := (self.blocks | own).get(name))
        )

    def draw(self, name: str, kind: str, density: str, count: str | None) -> str:
        """A parameter, or `count` of them, with the log density of one as a template."""
        name = self.source.fresh(name)
        self.blocks["parameters"].append(f"array[{count}] " * bool(count) + f"{kind} {name};")
        loop, one = (f"for (i in 1:{count}) ", f"{name}[i]") if count else ("", name)
        self.blocks["model"].append(f"{loop}target += {density.format(one)};")
        return name

    def each(self, name: str, kind: str, value: str, block: str = "transformed parameters") -> str:
        """A variable for each task. Gives that of task t."""
        name, lines = self.source.fresh(name), self.blocks[block]
        if self.tasks:
            lines += [f"array[{self.tasks}] {kind} {name};", f"{self.loop}{name}[t] = {value};"]
        else:
            lines.append(f"{kind} {name} = {value};")
        return name + self.at

    def theta(self, form: NonCentered) -> str:
        """Declares one task's θ for a likelihood that is not known yet, and gives its name."""
        value, free, odds = self.weights(form)
        if free:
            self.blocks["transformed parameters"].append(SWITCHING.replace("#", "//"))
            modes = (f"normal_lpdf({{0}} | {mode}, 1)" for mode in (-SWITCH_MODE, SWITCH_MODE))
            switch = self.draw("choice", "real", f"log_sum_exp({', '.join(modes)})", None)
            self.blocks["model"].append(f"if ({switch} > 0) target += {odds};")
            value = f"{switch} > 0 ? {free} : {value}"
        return self.each("theta", f"vector[{form.size}]", value)

    def weights(self, form: NonCentered) -> _Weights:
        constant, vector = self.source.constant, f"vector[{form.size}]"
        terms = []
        if form.loc.any():
            terms.append(constant("loc", form.loc) + "[t]'" * (form.loc.ndim == 2))
        for factor, level in form.steps:
            name = "factor" if level is None else f"level{level + 1}"
            count = self.tasks if level is None else f"counts[{level + 1}]"
            kind = f"vector[{factor.shape[1]}]" if factor.ndim == 2 else vector
            z = self.draw(f"unit_{name}", kind, "std_normal_lpdf({})", count)
            z += self.at if level is None else f"[nodes[{level + 1}, t]]"
            terms.append(f"{constant(name, factor)} {'*' if factor.ndim == 2 else '.*'} {z}")
        if form.steps:
            terms = [self.each("center", vector, " + ".join(terms))]
        basis = None if form.basis is None else constant("basis", form.basis)
        spread, density = self._spread(form), self._density(form.unit)
        unit = self.draw("unit", f"vector[{form.unit.size}]", density, self.tasks) + self.at

        def placed(factors: list[str]) -> str:
            scaled = " .* ".join([*factors, unit])
            if basis:
                scaled = f"{basis} * ({scaled})" if factors else f"{basis} * {unit}"
            return " + ".join([*terms, scaled])

        if form.fallback is None:
            return _Weights(placed(spread))
        width = " .* ".join(spread)
        if form.is_widened:
            self.blocks["transformed parameters"].append(WIDENING.replace("#", "//"))
        if form.unit.is_latent:
            least = constant("least", form.fallback.least)
            width = self.each("stretched", vector, f"hypot({width}, {least})")
        elif form.is_widened:
            width = constant("width", form.width)
        free = self.each("free", vector, placed([width]))
        odds = self._log_odds(form, free, f"sum(log({width})) - {density.format(unit)}")
        if form.is_widened:
            return _Weights(placed(spread), free, odds)
        self.sum_out(odds)
        return _Weights(free)

    def sum_out(self, odds: str) -> None:
        either = f"sum(log1p_exp({odds}))" if self.tasks else f"log1p_exp({odds})"
        self.blocks["model"].append(f"target += {either};")

    def _spread(self, form: NonCentered) -> list[str]:
        spread = [self.source.constant("scale", form.scale)] if form.is_scaled else []
        if form.unit.family == "horseshoe":
            size = form.unit.size
            density = f"cauchy_lpdf({{}} | 0, 1) + {size} * log(2)"
            local = self.draw("local", f"vector<lower=0>[{size}]", density, self.tasks)
            spread.append(local + self.at)
        return spread

    def _density(self, unit: Part) -> str:
        match unit.family:
            case "gaussian" | "horseshoe":
                return "std_normal_lpdf({})"
            case "laplace":
                return "double_exponential_lpdf({} | 0, 1)"
            case "student-t":
                df = self.source.constant("df", unit.values["df"])
                standard = f"zeros_vector({unit.size}), identity_matrix({unit.size})"
                return f"multi_student_t_lpdf({{}} | {df}, {standard})"
        return stan_code.log_density(unit, self.source, "{}")

    def _log_odds(self, form: NonCentered, free: str, rest: str) -> str:
        """Of the fallback given `free`. The density so far is that of not falling back."""
        assert form.fallback is not None
        constant, lines = self.source.constant, self.blocks["transformed parameters"]
        weight = constant("fallback", np.array(form.fallback.weight))
        loc = constant("fallback_loc", form.fallback.loc)
        distance = f"dot_self({constant('whitening', form.fallback.whitening)} * ({free} - {loc}))"
        volume = constant("log_volume", np.array(form.fallback.log_volume))
        odds, groups = self.source.fresh("log_odds"), "counts[1]" if form.depth else self.tasks
        if groups:
            lines.append(f"vector[{groups}] {odds} = rep_vector(logit({weight}), {groups});")
        else:
            lines.append(f"real {odds} = logit({weight});")
        own = odds + ("[nodes[1, t]]" if form.depth else self.at)
        lines.append(f"{self.loop}{own} += {volume} - {distance} / 2\n    + {rest};")
        self.blocks["model"].append(f"target += {f'{groups} * ' * bool(groups)}log1m({weight});")
        return odds

    def noise(self, noise: Noise) -> None:
        if not noise.spread:
            self.source.constant("noise", np.array(noise.median))
            return
        median = self.source.constant("median_noise", np.array(noise.median))
        spread = self.source.constant("noise_spread", np.array(noise.spread))
        z = self.draw("unit_noise", "real", "std_normal_lpdf({})", self.tasks) + self.at
        self.each("noise", "real", f"{median} * exp({spread} * {z})")


def for_stan(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    source = Source(stan_code.declare)
    program = Program(source, str(part.shape[0]) if len(part.shape) > 1 else None)
    if form is None:
        density = stan_code.log_density(with_density(part), source, "{0}")
        program.draw("theta", stan_code.type_of(part.shape), density, None)
    elif form.nodes is None:
        program.theta(form)
    else:
        source.constant("nodes", form.nodes + 1)
        source.constant("counts", form.nodes.max(1) + 1)
        rows = f"{program.loop}theta[t] = ({program.weights(form).fitted})';"
        program.blocks["transformed parameters"] += [f"matrix{list(part.shape)} theta;", rows]
    if noise:
        program.noise(noise)
    program.blocks["model"].append("// Add the likelihood here.")
    return program.text()


def stan_model(regression: Regression) -> str:
    program, form = Program(Source(stan_code.declare), "tasks"), regression.prior
    blocks, vector = program.blocks, f"vector[{form.size}]"
    blocks["data"] = _data(regression)
    if noise := regression.noise():
        program.noise(noise)
    fitted, free, odds = program.weights(form)
    if not free:
        program.each("theta", vector, fitted)
        blocks["model"].append(f"for (i in 1:N)\n  target += {_row(regression, 'theta')};")
        return program.text()
    program.each("fitted", vector, fitted)
    group, groups = ("nodes[1, {}]", "counts[1]") if form.depth else ("{}", "tasks")
    blocks["transformed parameters"] += [
        "real fitted_log_likelihood = 0;",
        "for (i in 1:N) {",
        f"  real own = {_row(regression, 'fitted')};",
        "  fitted_log_likelihood += own;",
        f"  {odds}[{group.format('task[i]')}] += {_row(regression, 'free')} - own;",
        "}",
    ]
    blocks["model"].append("target += fitted_log_likelihood;")
    program.sum_out(odds)
    drawn = f"array[{groups}] int falls_back = bernoulli_logit_rng({odds});"
    blocks["generated quantities"].append(drawn)
    chosen = f"falls_back[{group.format('t')}] ? free[t] : fitted[t]"
    program.each("theta", vector, chosen, "generated quantities")
    return program.text()


def _data(regression: Regression) -> list[str]:
    lines = [
        "int<lower=0> N;  // rows",
        f"matrix[N, {regression.encoding.shape[-1]}] x;  // the features above, the first all 1",
        f"array[N] {_LIKELIHOODS[regression.law][0]} y;",
        *(_EXPOSURE[name] for name in regression.exposure),
        "int<lower=1> tasks;",
        "array[N] int<lower=1, upper=tasks> task;",
    ]
    if depth := regression.prior.depth:
        lines += [
            f"array[{depth}] int<lower=1> counts;  // of the nodes at each level above the tasks",
            f"array[{depth}, tasks] int<lower=1> nodes;  // each task's node at those levels",
        ]
    return lines


def _row(regression: Regression, weights: str) -> str:
    """The log-likelihood of row i."""
    own, noise, shape = f"{weights}[task[i]]", regression.noise(), regression.encoding.shape
    eta = f"x[i] * {own}" if len(shape) == 1 else f"x[i] * to_matrix({own}, {shape[1]}, {shape[0]})"
    eta += " + offsets[i]" * ("offsets" in regression.exposure)
    level = "standard_error[i]"
    if noise:
        level = "noise[task[i]]" if noise.spread else "noise"
        level += " / sqrt(weight[i])" * ("weight" in regression.exposure)
    density = _LIKELIHOODS[regression.law][1].format(eta=eta, noise=level)
    return "weight[i] * " * regression.is_tempered + density
