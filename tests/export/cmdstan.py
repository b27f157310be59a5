"""Running CmdStan and brms in the current folder. scripts/test_exports.sh installs them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

needs_stan = pytest.mark.skipif("CMDSTAN" not in os.environ, reason="needs CmdStan")
needs_r = pytest.mark.skipif("BRMS_ENVIRONMENT" not in os.environ, reason="needs R and brms")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def r(code):
    Path("model.R").write_text(code, encoding="utf-8")
    return run("micromamba", "run", "-p", os.environ["BRMS_ENVIRONMENT"], "Rscript", "model.R")


def write(path, **values):
    Path(path).write_text(json.dumps({k: np.asarray(v).tolist() for k, v in values.items()}))


def call(*arguments):
    """Run model.stan on data.json, and read what it writes."""
    quickly = "O=0", "PRECOMPILED_HEADERS=true"
    run("make", "-C", os.environ["CMDSTAN"], *quickly, str(Path("model").resolve()))
    data = ["data", "file=data.json"] if Path("data.json").exists() else []
    run("./model", *arguments, *data, "random", "seed=1", "output", "file=out.csv", "sig_figs=17")
    return pd.read_csv("out.csv", comment="#")


def log_density(**values):
    write("at.json", **values)
    return call("log_prob", "constrained_params=at.json", "jacobian=0")["lp__"].item()


def sample(count=3000):
    return call("sample", "num_warmup=500", f"num_samples={count}")


def variable(draws, name):
    """As an array with the draws first. CmdStan writes the first index fastest."""
    columns = draws.filter(regex=rf"^{name}\.")
    shape = [int(size) for size in columns.columns[-1].split(".")[1:]]
    return columns.to_numpy().reshape(len(draws), *shape, order="F")


def through_brms(code, arguments):
    """Have brms write model.stan and data.json."""
    r(
        f"""{code}
        given <- list({arguments}, prior = prior, stanvars = stanvars)
        writeLines(do.call(make_stancode, given), "model.stan")
        data <- unclass(do.call(make_standata, given))
        jsonlite::write_json(data, "data.json", auto_unbox = TRUE, digits = I(17))
        """
    )
