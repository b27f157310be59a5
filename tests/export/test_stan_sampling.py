"""Optional: Stan and brms sample a fit's export. Each test compiles a program."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchbounds as tb
from tests.export import cmdstan
from tests.export.cmdstan import needs_r, variable
from tests.export.fits import CONTINUOUS, FITS, FORMULAS
from torchbounds.export.targets import export
from torchbounds.runs.stored import Stored

pytestmark = cmdstan.needs_stan
COLUMNS = {
    "formula": {"offsets": "-2 * b", "weight": "w"},
    "meta-analysis": {"standard_error": "se"},
    "binomial": {"y": "wins", "trials": "n"},
    "rates": {"y": "deaths", "offsets": "log(n)", "weight": "w"},
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_stan_model(name):
    fit = FITS[name]
    Path("model.stan").write_text(fit.code("stan", model=True))
    rows = fit.new
    task = np.arange(len(rows)) if name == "meta-analysis" else pd.factorize(rows.shop)[0]
    group = 0 * task if name == "rooted" else pd.factorize(rows.region)[0]
    nodes = pd.Series(group).groupby(task).first() + 1
    data = {"x": fit.inputs(rows), "y": rows.y + (fit.likelihood == "softmax"), "task": task + 1}
    data |= {key: rows.eval(value) for key, value in COLUMNS.get(name, {}).items()}
    sizes = {"N": len(rows), "tasks": len(nodes), "counts": [nodes.max()], "nodes": [nodes]}
    cmdstan.write("data.json", **data, **sizes)
    # One group here falls back with probability 0.01, which makes much of its deviation.
    draws = cmdstan.sample(20_000) if name in ("fallback", "nested fallback") else cmdstan.sample()
    fit.assert_sampled(variable(draws, "theta"), rows)


@pytest.mark.parametrize("name", ["fallback", "student-t"])
def test_stan_prior(name):
    fit = FITS[name]
    x, y, to_table = fit.in_its_units(fit.last)
    code = fit.code("stan").replace("// Add the likelihood here.", "y ~ normal(x * theta, noise);")
    Path("model.stan").write_text(
        f"data {{ matrix{list(x.shape)} x; vector[{len(y)}] y; }}\n{code}"
    )
    cmdstan.write("data.json", x=x, y=y)
    fit.assert_sampled(to_table(variable(cmdstan.sample(), "theta")), fit.last)


@needs_r
@pytest.mark.parametrize("name", ["fallback", "student-t", "horseshoe", "binomial"])
def test_brms_prior(name):
    fit = FITS[name]
    fit.last.to_csv("rows.csv")
    cmdstan.through_brms(fit.code("brms"), 'formula, prepare(read.csv("rows.csv"))')
    draws = variable(cmdstan.sample(), "b")
    fit.assert_sampled(fit.in_its_units(fit.last)[2](draws), fit.last)


@needs_r
@pytest.mark.parametrize("name", ["singular", "noise", "nested", "rooted", *FORMULAS])
def test_brms_model(name):
    """CmdStan only saves compiling through rstan: brms writes the program and reads the draws."""
    fit = FITS[name]
    fit.new.to_csv("rows.csv")
    code = fit.code("brms", model=True) + '\nrows <- prepare(read.csv("rows.csv"))'
    cmdstan.through_brms(code, "formula, rows")
    cmdstan.sample()
    # rstan knows only the older spelling of CmdStan's settings.
    Path("out.csv").write_text(
        Path("out.csv").read_text().replace("= false", "= 0").replace("= true", "= 1")
    )
    cmdstan.r(
        f"""{code}
        fit <- brm(formula, rows, prior = prior, stanvars = stanvars, empty = TRUE)
        fit$fit <- rstan::read_stan_csv("out.csv")
        fit <- rename_pars(fit)
        parts <- function(name) sort(strsplit(name, ":")[[1]])
        first <- rows[!duplicated(rows[intersect(c("shop", "row"), names(rows))]), ]
        weight <- function(name) {{
          total <- matrix(fixef(fit, summary = FALSE)[, name], ndraws(fit), nrow(first))
          effects <- ranef(fit, summary = FALSE)
          for (group in names(effects)) {{
            labels <- do.call(paste, c(first[strsplit(group, ":")[[1]]], sep = "_"))
            for (own in dimnames(effects[[group]])[[3]])
              if (identical(parts(own), parts(name)))
                total <- total + effects[[group]][, labels, own]
          }}
          total
        }}
        weights <- lapply(prior$coef[prior$class == "b" & prior$dpar == ""], weight)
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


@needs_r
def test_brms_as_the_comment_says():
    """Through rstan, from names that R and brms cannot take as they are."""
    odd = {"a": 'dose (mg) "x"\n\x01\u2028', "sector": "if", "y": "2 y__"}
    fit = FITS["singular"]
    tasks = tb.Tasks.from_frame(
        fit.table().rename(columns=odd), task="shop", target=odd["y"], features=[odd["a"], "if"]
    )
    tb.fit(tasks, "linear", covariance="full", noise="pooled", fallback=0, run="run")
    fit.one.rename(columns=odd).to_csv("rows.csv")
    code, call = export(Stored.read("run"), "brms").rsplit("#", 1)
    cmdstan.r(
        f"""{code}
        data <- read.csv("rows.csv", check.names = FALSE, encoding = "UTF-8")
        fit <- {call.strip()[:-1]}, chains = 2, seed = 1)
        write.csv(fixef(fit, summary = FALSE), "draws.csv", row.names = FALSE)
        """
    )
    fit.assert_sampled(pd.read_csv("draws.csv"), fit.one)
