"""A non-centred prior, the noise and the likelihood as the blocks of a Stan program."""

from collections import defaultdict

import numpy as np

from torchbounds.export.dialects import STAN, stan_type
from torchbounds.export.noncentered import SWITCH_MODE, NonCentered
from torchbounds.export.parts import Part
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Law, Source, indented
from torchbounds.export.writer import SWITCHING, Writer

_BLOCKS = (
    *("functions", "data", "transformed data", "parameters", "transformed parameters"),
    *("model", "generated quantities"),
)
_TARGET_TYPES = {
    "linear": "real",
    "logistic": "int<lower=0, upper=1>",
    "binomial": "int<lower=0>",
    "poisson": "int<lower=0>",
    "softmax": "int<lower=1>",
}
_EXPOSURE = {
    "offsets": "vector[N] offsets;  // their sum",
    "trials": "array[N] int<lower=0> trials;  // of which y are successes",
    "weight": "vector<lower=0>[N] weight;  // leave out the rows where it is 0",
    "standard_error": "vector<lower=0>[N] standard_error;",
}


class StanWriter(Writer):
    """Collects each block's lines. Every name passes through `source`, which may prefix it."""

    def __init__(self, source: Source, tasks: str | None = None) -> None:
        super().__init__(source, tasks)
        self.blocks: dict[str, list[str]] = defaultdict(list)
        self.index, self.loop = ("[t]", f"for (t in 1:{tasks})\n  ") if tasks else ("", "")
        self.log_odds = ""  # the name of each outermost group's log odds of falling back

    def text(self) -> str:
        own = {"functions": self.source.definitions, "transformed data": self.source.lines}
        return "\n".join(
            f"{name} {{\n{indented(lines, '  ')}\n}}"
            for name in _BLOCKS
            if (lines := (self.blocks | own).get(name))
        )

    def parameter(self, name: str, kind: str, density: str, count: str | None = None) -> str:
        """Add a parameter, or `count` of them. `density` is the log density of one, {0}."""
        name = self.source.fresh(name)
        array, loop = (f"array[{count}] ", f"for (i in 1:{count}) ") if count else ("", "")
        self.blocks["parameters"].append(f"{array}{kind} {name};")
        one = f"{name}[i]" if count else name
        self.blocks["model"].append(f"{loop}target += {density.format(one)};")
        return name

    def draw(self, name: str, law: Law, size: int | None, level: int | None = None) -> str:
        kind, density = _type_of(size), self.source.log_prob(law, "{0}")
        if law.is_positive:
            kind, density = f"vector<lower=0>[{size}]", f"{density} + {size} * log(2)"
        if level is None:
            return self.parameter(name, kind, density, self.tasks) + self.index
        name = self.parameter(name, kind, density, f"counts[{level + 1}]")
        return f"{name}[nodes[{level + 1}, t]]"

    def let(
        self, name: str, value: str, size: int | None = None, block: str = "transformed parameters"
    ) -> str:
        name, kind, lines = self.source.fresh(name), _type_of(size), self.blocks[block]
        if self.tasks:
            lines += [f"array[{self.tasks}] {kind} {name};", f"{self.loop}{name}[t] = {value};"]
        else:
            lines.append(f"{kind} {name} = {value};")
        return name + self.index

    def comment(self, text: str) -> None:
        self.blocks["transformed parameters"].append(text.replace("#", "//"))

    def let_noise(self, value: str) -> str:
        return self.let("noise", value)

    def mean(self, loc: np.ndarray) -> str:
        return super().mean(loc) + ("[t]'" if loc.ndim == 2 else "")

    def add_log_ratio(self, form: NonCentered, weight: str, log_ratio: str) -> None:
        odds, groups = self.source.fresh("log_odds"), "counts[1]" if form.depth else self.tasks
        start, each = f"real {odds} = logit({weight});", ""
        if groups:
            start = f"vector[{groups}] {odds} = rep_vector(logit({weight}), {groups});"
            each = f"{groups} * "
        own = odds + ("[nodes[1, t]]" if form.depth else self.index)
        self.blocks["transformed parameters"] += [start, f"{self.loop}{own} += {log_ratio};"]
        self.blocks["model"].append(f"target += {each}log1m({weight});")
        self.log_odds = odds

    def sum_out_fallback(self) -> None:
        either = f"log1p_exp({self.log_odds})"
        self.blocks["model"].append(f"target += {f'sum({either})' if self.tasks else either};")

    def theta(self, part: Part, form: NonCentered | None) -> str:
        """Declare one task's θ for a likelihood that is not known yet, and give its name."""
        if form is None:
            density = self.source.log_density(part, "{0}")
            return self.parameter("theta", stan_type(part.shape), density)
        value, free = self.weights(form)
        if free:
            self.comment(SWITCHING)
            modes = (f"normal_lpdf({{0}} | {mode}, 1)" for mode in (-SWITCH_MODE, SWITCH_MODE))
            choice = self.parameter("choice", "real", f"log_sum_exp({', '.join(modes)})")
            self.blocks["model"].append(f"if ({choice} > 0) target += {self.log_odds};")
            value = f"{choice} > 0 ? {free} : {value}"
        return self.let("theta", value, form.size)


def _type_of(size: int | None) -> str:
    return stan_type(() if size is None else (size,))


def for_stan(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    source = Source(STAN)
    program = StanWriter(source, str(part.shape[0]) if len(part.shape) > 1 else None)
    if form is None or form.nodes is None:
        program.theta(part, form)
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
    program, form = StanWriter(Source(STAN), "tasks"), regression.prior
    blocks = program.blocks
    blocks["data"] = _data(regression)
    if noise := regression.noise():
        program.noise(noise)
    fitted, free = program.weights(form)
    if not free:
        program.let("theta", fitted, form.size)
        blocks["model"].append(f"for (i in 1:N)\n  target += {_row(regression, 'theta')};")
        return program.text()
    program.let("fitted", fitted, form.size)
    group, groups = ("nodes[1, {}]", "counts[1]") if form.depth else ("{}", "tasks")
    blocks["transformed parameters"] += [
        "real fitted_log_likelihood = 0;",
        "for (i in 1:N) {",
        f"  real own = {_row(regression, 'fitted')};",
        "  fitted_log_likelihood += own;",
        f"  {program.log_odds}[{group.format('task[i]')}] += {_row(regression, 'free')} - own;",
        "}",
    ]
    blocks["model"].append("target += fitted_log_likelihood;")
    program.sum_out_fallback()
    drawn = f"array[{groups}] int falls_back = bernoulli_logit_rng({program.log_odds});"
    blocks["generated quantities"].append(drawn)
    chosen = f"falls_back[{group.format('t')}] ? free[t] : fitted[t]"
    program.let("theta", chosen, form.size, "generated quantities")
    return program.text()


def _data(regression: Regression) -> list[str]:
    lines = [
        "int<lower=0> N;  // rows",
        f"matrix[N, {regression.encoding.shape[-1]}] x;  // the features above, the first all 1",
        f"array[N] {_TARGET_TYPES[regression.law]} y;",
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
    if "offsets" in regression.exposure:
        eta += " + offsets[i]"
    level = "standard_error[i]"
    if noise:
        level = "noise[task[i]]" if noise.spread else "noise"
        if "weight" in regression.exposure:
            level += " / sqrt(weight[i])"
    density = STAN.likelihoods[regression.law].format(eta=eta, noise=level)
    return f"weight[i] * {density}" if regression.is_tempered else density
