"""Optional: Stan and brms sample a fit's export. Each test compiles a program."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.export import cmdstan
from tests.export.cmdstan import needs_r, variable
from tests.export.fits import CONTINUOUS, FITS

pytestmark = cmdstan.needs_stan


@pytest.mark.parametrize("name", CONTINUOUS)
def test_stan_model(name):
    fit = FITS[name]
    Path("model.stan").write_text(fit.code("stan", model=True))
    task, rows = pd.factorize(fit.new.shop)[0], fit.new
    group = pd.factorize(rows.region)[0] if name.startswith("nested") else 0 * task
    nodes = pd.Series(group).groupby(task).first() + 1
    data = {"x": fit.inputs(rows), "y": rows.y + (fit.likelihood == "softmax"), "task": task + 1}
    sizes = {"N": len(rows), "tasks": len(nodes), "counts": [nodes.max()], "nodes": [nodes]}
    cmdstan.write("data.json", **data, **sizes)
    fit.assert_sampled(variable(cmdstan.sample(), "theta"), rows)


@pytest.mark.parametrize("name", ["fallback", "student-t"])
def test_stan_prior(name):
    fit = FITS[name]
    x, y, to_table = fit.in_its_units(fit.one)
    code = fit.code("stan").replace("// Add the likelihood here.", "y ~ normal(x * theta, noise);")
    Path("model.stan").write_text(
        f"data {{ matrix{list(x.shape)} x; vector[{len(y)}] y; }}\n{code}"
    )
    cmdstan.write("data.json", x=x, y=y)
    fit.assert_sampled(to_table(variable(cmdstan.sample(10_000), "theta")), fit.one)


@needs_r
@pytest.mark.parametrize("name", ["fallback", "student-t", "horseshoe"])
def test_brms_prior(name):
    fit = FITS[name]
    fit.one.to_csv("rows.csv")
    cmdstan.through_brms(fit.code("brms"), 'formula, prepare(read.csv("rows.csv"))')
    draws = variable(cmdstan.sample(10_000), "b")
    fit.assert_sampled(fit.in_its_units(fit.one)[2](draws), fit.one)


@needs_r
@pytest.mark.parametrize("name", ["singular", "noise", "nested", "rooted", "poisson"])
def test_brms_model(name):
    """CmdStan only saves compiling through rstan: brms writes the program and reads the draws."""
    fit = FITS[name]
    fit.new.to_csv("rows.csv")
    code = fit.code("brms", model=True) + '\nrows <- prepare(read.csv("rows.csv"))'
    cmdstan.through_brms(code, "formula, rows")
    cmdstan.sample()
    cmdstan.r(
        f"""{code}
        fit <- brm(formula, rows, prior = prior, stanvars = stanvars, empty = TRUE)
        fit$fit <- rstan::read_stan_csv("out.csv")
        fit <- rename_pars(fit)
        # The predictor with one feature at 1 and the others at 0 gives that weight.
        tasks <- rows[!duplicated(rows$shop), ]
        features <- setdiff(rownames(fixef(fit)), c("Intercept", "sigma_Intercept"))
        at <- function(feature) {{
          for (name in features) tasks[[name]] <- as.numeric(name == feature)
          posterior_linpred(fit, newdata = tasks)
        }}
        weights <- c(list(at("")), lapply(features, function(name) at(name) - at("")))
        jsonlite::write_json(weights, "weights.json", digits = I(17))
        """
    )
    weights = np.array(json.loads(Path("weights.json").read_text()))
    fit.assert_sampled(weights.transpose(1, 2, 0), fit.new)


@needs_r
def test_brms_gives_each_prior_to_the_column_of_its_name():
    """With the user's own formula, in another order, and then with another baseline."""
    fit = FITS["singular"]
    fit.one.to_csv("rows.csv")
    code = fit.code("brms") + '\nrows <- read.csv("rows.csv")'
    with pytest.raises(AssertionError, match="b_sectorCatholic"):
        cmdstan.through_brms(code, "y ~ 0 + Intercept + sector + a, rows")
    code += '\nrows$sector <- factor(rows$sector, c("Public", "Catholic"))'
    cmdstan.through_brms(code, "y ~ 0 + Intercept + sector + a, rows")
    fit.assert_sampled(variable(cmdstan.sample(), "b")[:, [0, 2, 1]], fit.one)
