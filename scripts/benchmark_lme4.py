"""Measure `fit` beside lme4, and on a million tasks.

    python scripts/benchmark_lme4.py --data FOLDER [--sets chem97,verbagg] [--cache FOLDER]
    python scripts/benchmark_lme4.py --scale 100000,1000000

The first needs `Rscript` with lme4, and the tables that SETS names. Both use one thread.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import resource
import runpy
import statistics
import subprocess
import tempfile
import time
import timeit
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import torchbounds as tb

HERE = Path(__file__).parent
ORACLES = runpy.run_path(str(HERE.parent / "tests" / "tasks" / "oracles.py"))


class Problem(NamedTuple):
    task: str
    target: str
    features: list[str]
    likelihood: str


SETS = {
    "radon": Problem("county", "log_radon", ["floor"], "linear"),
    "chem97": Problem("school", "score", ["gcsescore", "female", "age"], "linear"),
    "fertility_ar": Problem("country", "d_tfr", [f"lag{i}" for i in range(1, 9)], "linear"),
    "contraception": Problem("district", "use", ["age", "age2", "urban", "has_child"], "logistic"),
    "verbagg": Problem("person", "yes", ["scold", "shout", "self_blame", "do"], "logistic"),
}


def lme4(frame: pd.DataFrame, problem: Problem, cache: Path) -> dict[str, Any]:
    table = frame[problem.features].assign(task=frame[problem.task], y=frame[problem.target])
    text, script = table.to_csv(index=False), HERE / "benchmark_lme4.R"
    answer = cache / f"{hashlib.sha256(text.encode() + script.read_bytes()).hexdigest()[:16]}.json"
    if not answer.exists():
        answer.with_suffix(".csv").write_text(text)
        command = ["Rscript", str(script), str(answer.with_suffix(".csv")), problem.likelihood]
        alone = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=alone, check=False)
        if done.returncode:
            raise SystemExit(f"lme4 failed:\n{done.stderr}")
        answer.write_text(done.stdout)
    return json.loads(answer.read_text())


def true_losses(frame: pd.DataFrame, problem: Problem, prior: dict[str, Any]) -> np.ndarray:
    """Each task's log-loss under a Gaussian prior, by code that shares nothing with `fit`."""
    loc = np.asarray(prior["loc"])
    covariance = np.asarray(prior["covariance"]).reshape(len(loc), -1)
    tasks = ORACLES["designs"](frame, *problem[:3])
    if problem.likelihood == "linear":
        return np.array(
            [ORACLES["linear_loss"](*t, loc, covariance, prior["noise"]) for t in tasks]
        )
    return np.array([ORACLES["quadrature"]("logistic", *t, loc, covariance, 7)[0] for t in tasks])


def timed_fit(frame: pd.DataFrame, problem: Problem, **options: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    tasks = tb.Tasks.from_frame(
        frame, task=problem.task, target=problem.target, features=problem.features
    )
    return tb.fit(tasks, problem.likelihood, **options), time.perf_counter() - began


def beside_lme4(name: str, data: Path, cache: Path) -> None:
    problem, frame = SETS[name], pd.read_csv(data / f"{name}.csv")
    inputs = frame[problem.features]
    frame[problem.features] = (inputs - inputs.mean()) / inputs.std()
    theirs, linear = lme4(frame, problem, cache), problem.likelihood == "linear"
    same = {"covariance": "full", "noise": "pooled" if linear else None}
    runs = [timed_fit(frame, problem, **same) for _ in range(4)]
    ours, seconds = runs[0][0], statistics.median(took for _, took in runs[1:])
    gaps = tb.certify(ours, frame).per_task.numpy() - true_losses(frame, problem, vars(ours))
    print(f"{name}: {ours.tasks:,} tasks, lme4 {theirs['version']}, torch {torch.__version__}")
    print(f"  −log likelihood  lme4 {theirs['log_loss']:.4f}, fit {ours.log_loss:.4f}")
    print(f"  above the truth  mean {gaps.mean():.2g}, from {gaps.min():.2g} to {gaps.max():.2g}")
    print(
        f"  seconds          lme4 {theirs['seconds']:.3g}, fit {seconds:.3g}: "
        f"{theirs['seconds'] / seconds:.3g} times faster"
    )
    is_past = pd.factorize(frame[problem.task])[0] % 2 == 0
    past, new = frame[is_past], frame[~is_past]
    reference = true_losses(new, problem, lme4(past, problem, cache))
    ours, seconds = timed_fit(past, problem)
    noise = "" if not linear else ", noise per task" if ours.noise_spread else ", pooled noise"
    print(f"  defaults         {ours.covariance_model}{noise}, in {seconds:.2g} seconds")
    print(f"  held out, lme4   {reference.mean():.4f} a task")
    held = {"certified": tb.certify(ours, new).per_task.numpy()}
    if not linear:
        held["true"] = true_losses(new, problem, vars(ours))
    for kind, losses in held.items():
        change = losses - reference
        error = change.std(ddof=1) / np.sqrt(len(change))
        print(f"  held out, fit    {change.mean():+.4f} ± {error:.2g} ({kind})", flush=True)


def with_shared_effects(data: Path) -> None:
    """chem97's model with shared effects, standard errors included."""
    formula, frame = (
        "score ~ gcsescore * female + age + (1 + gcsescore | school)",
        data / "chem97.csv",
    )
    code = (
        "suppressMessages(library(lme4)); given <- commandArgs(TRUE); rows <- read.csv(given[2]); "
        "fit <- function() system.time(vcov(lmer(as.formula(given[1]), rows, REML = FALSE)))[[3]]; "
        "cat(median(replicate(5, fit())))"
    )
    alone = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = ["Rscript", "-e", code, formula, str(frame)]
    theirs = float(subprocess.run(command, capture_output=True, env=alone, check=True).stdout)
    rows = pd.read_csv(frame)
    ours = statistics.median(
        timeit.repeat(
            lambda: tb.fit(tb.Tasks.from_formula(formula, rows), "linear", reml=False), number=1
        )
    )
    print(f"{formula}: lme4 {theirs:.3g} s, fit {ours:.3g} s: {theirs / ours:.3g} times faster")


def at_scale(count: int, options: dict[str, str]) -> tuple[float, float]:
    """Seconds and peak gigabytes, the table included, for tasks of 10 rows and 8 features."""
    torch.set_num_threads(1)
    for tasks in 2000, count:
        random = np.random.default_rng(0)
        x, weights = random.normal(size=(tasks, 10, 8)), random.normal(0.3, 0.5, (tasks, 9))
        y = np.einsum("tri,ti->tr", x, weights[:, 1:]) + random.normal(
            weights[:, :1], 1, (tasks, 10)
        )
        began = time.perf_counter()
        table = tb.Tasks.from_arrays(x.reshape(-1, 8), y.ravel(), np.repeat(np.arange(tasks), 10))
        tb.fit(table, "linear", **options)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the folder of tables")
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--cache", type=Path, help="keeps lme4's answers and timings between runs")
    parser.add_argument("--scale", help="numbers of tasks, such as 100000,1000000")
    asked = parser.parse_args()
    if not (asked.data or asked.scale):
        parser.error("give --data or --scale")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as scratch:
        cache = asked.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        for name in asked.sets.split(",") if asked.data else ():
            beside_lme4(name, asked.data, cache)
            if name == "chem97":
                with_shared_effects(asked.data)
    for options in ({"covariance": "full", "noise": "pooled"}, {}) if asked.scale else ():
        for count in map(int, asked.scale.split(",")):
            # A process of its own, so that the peak is this job's.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak = pool.apply(at_scale, (count, options))
            print(f"{count:,} tasks, {options or 'defaults'}: {seconds:.3g} s, {peak:.2g} GB")


if __name__ == "__main__":
    main()
