"""torchbounds evaluate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from torchbounds.cli import options, output, reading

if TYPE_CHECKING:
    from torchbounds.engine.evaluate import Evaluation


def command(
    context: Context,
    weights: Annotated[
        list[str] | None, Argument(help="Files, a folder or a glob, with one θ* a row.")
    ] = None,
    prior: Annotated[
        str,
        Option(
            "--prior",
            metavar="PRIOR",
            help="A family, or a run folder, whose assumptions are then the defaults.",
        ),
    ] = "gaussian",
    set_: options.Set = None,
    groups: options.Groups = None,
    horizon: options.Horizon = None,
    likelihood: options.Likelihood = None,
    noise: options.Noise = None,
    design: options.DesignKind = None,
    radius: options.Radius = None,
    inputs: options.Inputs = None,
    method: options.Method = None,
    grid: Annotated[
        list[str] | None,
        Option(
            "--grid",
            metavar="NAME=LOW:HIGH:COUNT",
            help="Log-spaced values, or a list A,B,C, for a hyperparameter or the horizon.",
        ),
    ] = None,
    objective: Annotated[
        str,
        Option("--objective", metavar="NAME", help="cvar:SHARE sets the tail that is reported."),
    ] = "mean",
    out: Annotated[
        Path | None,
        Option(
            "--out", metavar="FILE.npy", help="Write each row's bound, and its φ to FILE.phi.npy."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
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
    """Bound the regret against every weight vector, in one pass."""
    from torchbounds.cli import building
    from torchbounds.engine import evaluate
    from torchbounds.engine.ranks import torchrun_job
    from torchbounds.runs.folder import Run
    from torchbounds.tuning.tails import Criterion

    if run and options.asks_only_for_the_result(context, "evaluate"):
        return _show(evaluate.load_evaluation(Run(run)), as_json, None, run)
    if not weights and sample is None:
        raise ValueError("give WEIGHTS, or --sample PRIOR with --shape ROWS,N")
    axes = _grid([building.assignment(entry, "--grid") for entry in grid or ()])
    origin, criterion = building.open_prior(prior), Criterion.parse(objective)
    built = building.prior_from(origin, building.settings_from(set_, groups))
    flags = {"horizon": horizon, "likelihood": likelihood, "noise": noise, "radius": radius}
    defaults = {"horizon": axes["horizon"][0]} if "horizon" in axes else {}
    marks = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    known = building.inputs_from(inputs, **marks)
    chosen, method = building.design_from(
        origin, defaults, known, design=design, method=method, **flags
    )
    tail = criterion.tail or (1.0 if criterion.name.startswith("cvar") else 0.05)
    parts = {"key": key, "flatten": flatten, "header": header, "index": index, "sheet": sheet}
    source = building.source_from(weights, sample, shape, seed, **marks, **parts)
    place = options.take_device(device, source, run if resume else None)
    with torchrun_job(place) as distributed, output.status() as say:
        result = evaluate.evaluate(
            built,
            source,
            chosen,
            method=method,
            grid=axes,
            out=out,
            overwrite=overwrite,
            tail=tail,
            run=run,
            resume=resume,
            device=place,
            distributed=distributed,
            progress=lambda done, total: say(f"bounding: {done:,} of {total:,} rows"),
            **options.memory_option(memory),
        )
    _show(result, as_json, out, run)


def _show(result: "Evaluation", as_json: bool, out: Path | None, run: Path | None) -> None:
    if as_json:
        output.show_json(result._document().plain())
    else:
        output.show_result(result, ("Written to", out), ("Run", run))


def _grid(entries: list[tuple[str, str]]) -> dict[str, list[float]]:
    import numpy as np

    from torchbounds.engine.grid import refuse_large_grid

    axes: dict[str, list[float]] = {}
    size = 1
    for name, text in entries:
        spaced = text.count(":") == 2
        try:
            numbers = [float(part) for part in text.split(":" if spaced else ",")]
        except ValueError:
            numbers = []
        valid = not spaced or (numbers and min(numbers) > 0 and numbers[2].is_integer())
        if not numbers or not valid or name in axes:
            raise ValueError(
                "--grid needs NAME=LOW:HIGH:COUNT with positive ends, or NAME=A,B,C, and each "
                f"name once; got {name}={text}"
            )
        size *= int(numbers[2]) if spaced else len(numbers)
        refuse_large_grid(size)
        axes[name] = (
            np.geomspace(numbers[0], numbers[1], int(numbers[2])).tolist() if spaced else numbers
        )
    return axes
