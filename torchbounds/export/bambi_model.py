"""Bambi. Its priors are independent, so each term's is a view of weights drawn jointly by PyMC."""

import re

import numpy as np

from torchbounds.data.formulas.coding import Product
from torchbounds.export import table_code
from torchbounds.export.dialects import PYMC
from torchbounds.export.parts import CannotExpress
from torchbounds.export.pymc_model import PyMCWriter
from torchbounds.export.regression import Regression
from torchbounds.export.source import Source, indented

_FAMILIES = {"linear": "gaussian", "logistic": "bernoulli"}  # where the name is not ours

_VIEW = '''\
def view(rows, pick, by_task=False):
    """A prior that makes its term equal to pick(model), where the model has the joint draws."""

    def build(name, dims=None, **unused):
        model = pm.modelcontext(None)
        if "theta" not in model.named_vars:
            draw(rows)
        return pm.Deterministic(name, pm.math.as_tensor(pick(model)), dims=dims)

    # Bambi wants a hyperprior in any term that varies by task.
    unused = {"unused": bmb.Prior("Nothing", dist=lambda name, dims: None)} if by_task else {}
    return bmb.Prior("Fitted", auto_scale=False, dist=build, **unused)'''

_REGRESSION = '''\
def regression(table):
    """The model of a DataFrame's rows: regression(table).fit().

    With one task, the common terms are its weights. With more, they are the prior's mean, and a
    term such as `1|task` is each task's difference from it, at all levels together.
    """
    rows = read(table)
    data = pd.DataFrame(rows.x[:, 1:], columns=terms[1:])
    data[response], data["known"] = rows.y, {offsets}
    data[group] = pd.Categorical.from_codes(rows.task, rows.names, ordered=True)
    right, priors = ["1", "offset(known)"], {{}}
    for at, term in enumerate(terms):
        written, column = f"`{{term}}`" if at else "1", rows.x[:, at]
        is_refused = at > 0 and (column == column[0]).all()  # as a common term, by Bambi
        by_task = varies[at] and (len(rows.names) > 1 or is_refused)
        if by_task:
            right.append(f"({{'0 + ' * bool(at)}}{{written}} | `{{group}}`)")
            priors[f"{{term if at else 1}}|{{group}}"] = view(
                rows, lambda model, at=at: model["theta"][:, at] - mean[at], by_task=True
            )
        if is_refused:
            data["known"] += column * mean[at]
            continue
        right += [written] * bool(at)
        own = (lambda model, at=at: mean[at]) if by_task else (lambda m, at=at: m["theta"][0, at])
        priors[term] = view(rows, own)
{outcome}
    return bmb.Model(
        bmb.Formula(*formulas), data, "{family}", priors, auto_scale=False, center_predictors=False
    )'''


def bambi_model(regression: Regression) -> str:
    encoding, form, source = regression.encoding, regression.prior, Source(PYMC)
    if encoding.classes:
        raise CannotExpress("Bambi fixes a reference class at 0; export to pymc")
    if regression.is_tempered and regression.law == "binomial":
        raise CannotExpress("Bambi cannot weight a binomial's rows; export to pymc")
    model = PyMCWriter(source, "tasks")
    model.lines += ['"""All the tasks\' weights, in the current PyMC model."""']
    model.lines += table_code.sizes(regression)
    model.lines.append(model.theta(form))
    outcome = _outcome(regression, model)
    wanted = [*map(_term, encoding.products), regression.target, ":".join(encoding.task)]
    *terms, response, group = _distinct(wanted, regression)
    source.lines += [f"terms = {terms!r}", f"response, group = {response!r}, {group!r}"]
    source.constant("mean", np.broadcast_to(form.loc, form.size))
    varies = regression.model.varies.any(0) | (
        bool(form.fallback) and not regression.model.is_shifted
    )
    source.lines.append(f"varies = {varies.tolist()}")
    source.definitions += [
        *table_code.reader(regression),
        f"def draw(rows):\n{model.body()}",
        _VIEW,
    ]
    text = _REGRESSION.format(
        offsets="rows.offsets" if "offsets" in regression.exposure else "0.0",
        outcome=indented(outcome, "    "),
        family=_FAMILIES.get(regression.law, regression.law),
    )
    return source.python(f"{table_code.IMPORTS}\nimport bambi as bmb\nimport pymc as pm", text)


def _outcome(regression: Regression, model: PyMCWriter) -> list[str]:
    """The lines that define `formulas`, and any prior of the noise."""
    exposure, noise, lines, left = regression.exposure, regression.noise(), [], "`{response}`"
    if "trials" in exposure:
        lines, left = ['data["trials"] = rows.trials'], f"p({left}, trials)"
    elif regression.is_tempered:
        lines, left = ['data["weight"] = rows.weight'], f"weighted({left}, weight)"
    lines.append(f"formulas = [f\"{left} ~ {{' + '.join(right)}}\"]")
    if regression.likelihood != "linear":
        return lines
    if noise and not noise.spread and "weight" not in exposure:
        return [*lines, f'priors["sigma"] = view(rows, lambda model: {model.noise(noise)})']
    scale = "-np.log(rows.weight) / 2" if "weight" in exposure else "0.0"
    lines.append(f'data["log_scale"] = {scale if noise else "np.log(rows.standard_error)"}')
    if noise and noise.spread:
        model.lines.append(model.noise(noise))
        term, name, value = "0 + (1 | `{group}`)", "1|{group}", 'model["task_noise"]), by_task=True'
    else:
        term, name, value = "1", "Intercept", f"{model.noise(noise) if noise else 1})"
    return [
        *lines,
        f'formulas.append(f"sigma ~ {term} + offset(log_scale)")',
        f'priors["sigma"] = {{f"{name}": view(rows, lambda model: pm.math.log({value})}}',
    ]


def _term(product: Product) -> str:
    """As Bambi's summary names it: `Intercept`, `age`, `sector[Public]`, `age:sector[Public]`."""
    levels = ", ".join(level for _, level in product if level is not None)
    name = ":".join(variable for variable, _ in product) or "Intercept"
    return f"{name}[{levels}]" if levels else name


def _distinct(wanted: list[str], regression: Regression) -> list[str]:
    """Names that a formula can quote, that ArviZ can store, and that the model does not use."""
    taken = {"theta", "task_noise", "known", "sigma", "mu", "p", "unit", "local", "kept", "1"}
    taken |= {"falls_back", "with_fallback", "chain", "draw", "common", "group_specific"}
    taken |= {"log_scale", *regression.exposure}
    names = []
    for name in wanted:
        name = "".join(x if x.isprintable() else "_" for x in re.sub(r"[`|/]", "_", name))
        while name in taken or not name or re.fullmatch(r"unit_(noise|factor|level\d+)", name):
            name += "_"
        taken.add(name)
        names.append(name)
    return names
