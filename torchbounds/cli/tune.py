"""torchbounds tune"""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from torchbounds.cli import options, output, reading


def command(
    context: Context,
    weights: Annotated[
        list[str] | None,
        Argument(
            help="Files, a folder or a glob, with one θ* a row; or with --base, checkpoints.  "
            "[default: the packaged example]"
        ),
    ] = None,
    base: Annotated[
        str | None,
        Option("--base", metavar="FILE", help="Tune for a whole network, from its fine-tunes."),
    ] = None,
    rank: Annotated[
        int | None, Option("--rank", min=0, help="With --base, the most directions.  [default: 8]")
    ] = None,
    prior: Annotated[
        list[str] | None,
        Option(
            "--prior",
            metavar="PRIOR",
            help="gaussian, student-t, laplace, spike-and-slab, hierarchical, horseshoe, "
            "scale-mixture, or a run folder. Name several to rank them.  [default: gaussian]",
        ),
    ] = None,
    set_: options.Set = None,
    freeze: options.Freeze = None,
    loc: Annotated[
        bool,
        Option(
            "--loc",
            "--location",
            help="Also tune a mean for each feature. torchrun needs --location.",
        ),
    ] = False,
    per_feature: Annotated[
        bool, Option("--per-feature", help="Tune a scale for each feature.")
    ] = False,
    groups: options.Groups = None,
    horizon: options.Horizon = None,
    likelihood: options.Likelihood = None,
    noise: options.Noise = None,
    design: options.DesignKind = None,
    radius: options.Radius = None,
    inputs: options.Inputs = None,
    method: options.Method = None,
    objective: Annotated[
        str, Option("--objective", metavar="NAME", help="mean, max, or cvar:SHARE as in cvar:0.05.")
    ] = "mean",
    phi: Annotated[str, Option("--phi", metavar="HOW", help="optimal or learned.")] = "optimal",
    holdout: Annotated[
        float, Option("--holdout", help="The share of rows on which several priors are ranked.")
    ] = 0.2,
    max_steps: Annotated[int, Option("--max-steps", min=1, help="When to give up.")] = 1000,
    sample: options.Sample = None,
    shape: options.Shape = None,
    seed: options.Seed = 0,
    key: reading.Key = None,
    flatten: reading.Flatten = None,
    delimiter: reading.Delimiter = None,
    decimal: reading.Decimal = None,
    encoding: reading.Encoding = None,
    header: reading.Header = None,
    index: reading.Index = None,
    sheet: reading.Sheet = None,
    device: options.Device = "auto",
    memory: options.Memory = None,
    run: options.RunFolder = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Tune a prior on weight vectors or past fine-tunes, by descent on its regret bound."""
    from torchbounds.cli import building, tune_network
    from torchbounds.engine.ranks import Ranks, torchrun_job
    from torchbounds.runs import folder
    from torchbounds.runs.lock import locked
    from torchbounds.tuning import ranking, tune

    if run and options.asks_only_for_the_result(context, "tune", "rank"):
        return _show_run(run, as_json)
    if run and options.asks_only_for_the_result(context, "tune-network"):
        return tune_network.show_run(run, as_json)
    if resume and run is None:
        raise ValueError("--resume needs --run DIR, the folder to continue")
    if base is not None:
        return tune_network.command(context)
    if rank is not None:
        raise ValueError("--rank needs --base FILE, the network that was fine-tuned")

    names = [part for entry in prior or ["gaussian"] for part in _split(entry)]
    origins = {_label(name): building.open_prior(name) for name in names}
    if len(origins) < len(names):
        raise ValueError(f"--prior repeats a name: {', '.join(map(_label, names))}")
    defaults = {} if weights or sample else building.EXAMPLE_ASSUMPTIONS
    if len(names) > 1 and method is None:
        method = _ranking_method(run if resume else None, next(iter(origins)), phi)
    flags = {"horizon": horizon, "likelihood": likelihood, "noise": noise, "radius": radius}
    marks = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    known, first = building.inputs_from(inputs, **marks), next(iter(origins.values()))
    if inputs and phi == "learned":
        method = method or "exact"  # The default, tight, has no φ.
    chosen, method = building.design_from(
        first, defaults, known, design=design, method=method, **flags
    )
    parts = {"key": key, "flatten": flatten, "header": header, "index": index, "sheet": sheet}
    source = building.source_from(weights, sample, shape, seed, **marks, **parts)
    values = building.settings_from(set_, groups)
    frozen = options.names_in(freeze)
    row, priors, freezes = building.location_shape(chosen, source), {}, {}
    for name, origin in origins.items():
        # With several families, a name goes to those that have it, and must suit at least one.
        foreign = {n for other in origins.values() for n in building.settable(other)}
        foreign -= set(building.settable(origin))
        built = building.prior_from(origin, {k: v for k, v in values.items() if k not in foreign})
        with_loc = loc and "loc" not in foreign
        priors[name] = building.widened(built, row, loc=with_loc, per_feature=per_feature)
        freezes[name] = [n for n in frozen if n not in foreign]
    shared: dict[str, Any] = {"method": method, "objective": objective, "resume": resume}
    shared |= options.memory_option(memory)
    label = next(iter(priors)) if len(priors) == 1 else "ranking"
    place = options.take_device(device, source, run if resume else None)
    with contextlib.ExitStack() as stack:
        distributed = stack.enter_context(torchrun_job(place))
        shared |= {"device": place, "distributed": distributed}
        ranks = Ranks.current(distributed, place)
        path = stack.enter_context(folder.or_new(run, label, ranks.from_leader))
        stack.enter_context(locked(path, ranks.from_leader))
        say = stack.enter_context(output.status())

        def tune_one(name: str, row_weights: Any, where: Path) -> tune.Tuned:
            def progress(step: int, value: float) -> None:
                say(f"tuning {name} in {where}: step {step}, objective {value:.6g}")

            own: dict[str, Any] = shared | {
                "freeze": freezes[name],
                "weights": row_weights,
                "run": where,
            }
            own |= {"phi": phi, "max_steps": max_steps, "progress": progress}
            return tune.tune(priors[name], source, chosen, **own)

        if len(priors) == 1:
            tune_one(label, None, path)
        else:
            split: dict[str, Any] = {"holdout": holdout, "seed": seed, "run": path}
            ranking.rank(priors, source, chosen, tune_one, **split, **shared)
    if ranks.leads:
        _show_run(path, as_json)


def _ranking_method(resumed: Path | None, first: str, phi: str) -> str | None:
    """A Gaussian Q is looser for some families than others, so each gets its tightest bound."""
    from torchbounds.runs.folder import Run

    if resumed is not None and (resumed / first / "settings.json").exists():
        return Run(resumed / first).settings().method
    return "tight" if phi == "optimal" else None


def _show_run(path: Path, as_json: bool) -> None:
    """A finished run. A ranking shows its winner, and then every family's score."""
    from torchbounds.runs.documents import RankResult
    from torchbounds.runs.folder import Run
    from torchbounds.runs.worth import ranking_in_words
    from torchbounds.tuning.tune import load_tuned

    result = Run(path).result()
    ranked = result if isinstance(result, RankResult) else None
    search = path / ranked.ranking[0].name if ranked else path
    tuned = load_tuned(Run(path), Run(search))
    if as_json:
        ranking = (
            ranked.model_dump(include={"held_out_rows", "ranking"}, exclude_unset=True)
            if ranked
            else {}
        )
        verdict = {"verdict": ranking_in_words(ranked.ranking)} if ranked else {}
        return output.show_json(tuned._document().plain() | ranking | verdict)
    output.show_result(tuned, ("Run", path))
    if ranked:
        rows = [
            (
                entry.name,
                f"{entry.held_out:.6g}",
                f"{entry.difference:.4g}"
                + (f" ± {entry.standard_error:.2g}" if entry.standard_error else ""),
                entry.message,
            )
            for entry in ranked.ranking
        ]
        held_out = f"On {ranked.held_out_rows:,} held-out rows"
        output.show_table(["Prior", held_out, "Above the best", "Search"], rows)
        output.show_facts([("Ranking", ranking_in_words(ranked.ranking))])


def _split(entry: str) -> list[str]:
    return [entry] if Path(entry).exists() else [name.strip() for name in entry.split(",")]


def _label(name: str) -> str:
    path = Path(name).resolve()
    return (path.parent if path.is_file() else path).name
