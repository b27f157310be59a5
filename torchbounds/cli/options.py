"""Options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from torchbounds.cli import output

if TYPE_CHECKING:
    import torch

Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Device = Annotated[
    str,
    Option(
        "--device", metavar="DEVICE", help="cpu, cuda, cuda:N, or auto for CUDA if there is one."
    ),
]
Freeze = Annotated[
    list[str] | None,
    Option("--freeze", metavar="NAME", help="A hyperparameter to leave as it is."),
]
RunFolder = Annotated[
    Path | None,
    Option("--run", "--run-dir", metavar="DIR", help="The run folder. torchrun needs --run-dir."),
]
Resume = Annotated[
    bool, Option("--resume", help="Continue --run, or print its result if it has finished.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Let --out replace an existing file that is not an input.")
]
Seed = Annotated[int, Option("--seed", min=0, help="Seeds whatever is drawn at random.")]

Set = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A hyperparameter, as in df=3 or scales=1,0.5."),
]
Groups = Annotated[
    list[str] | None,
    Option("--groups", metavar="A,A,B", help="One label a task. Repeat for each inner level."),
]
Horizon = Annotated[
    str | None,
    Option(
        "--horizon", metavar="T", help="How many examples the learner sees; or one a task, T1,T2."
    ),
]
Likelihood = Annotated[
    str | None,
    Option(
        "--likelihood", metavar="NAME", help="linear, logistic, softmax, or with --inputs poisson."
    ),
]
Noise = Annotated[
    float | None, Option("--noise", help="The linear model's standard deviation.  [default: 1]")
]
DesignKind = Annotated[
    str | None, Option("--design", metavar="NAME", help="ball or standardized.  [default: ball]")
]
Radius = Annotated[
    float | None, Option("--radius", help="The largest ‖x‖ in the ball.  [default: 1]")
]
Inputs = Annotated[
    str | None,
    Option(
        "--inputs",
        metavar="FILE",
        help="The inputs, in place of --horizon: (T, n), or (rows, T, n) with a set for each θ*.",
    ),
]
Method = Annotated[
    str | None,
    Option(
        "--method",
        metavar="NAME",
        help="closed, exact or tight.  [default: exact; with --inputs or to rank priors, tight]",
    ),
]
Memory = Annotated[
    str | None,
    Option("--memory", metavar="SIZE", help="The budget for chunks of rows, as in 500MB."),
]
Sample = Annotated[
    str | None,
    Option(
        "--sample",
        metavar="PRIOR",
        help="Draw the weights from a run, or a family as in student-t:df=3.",
    ),
]
Shape = Annotated[
    str | None, Option("--shape", metavar="ROWS,N", help="What --sample draws: ROWS,N or ROWS,K,N.")
]


def memory_option(text: str | None) -> dict[str, float]:
    """The keyword argument for --memory, if it was given."""
    if text is None:
        return {}
    size = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?)\s*([kmgt]?)(i?)b?", text.strip().lower())
    if not size:
        raise ValueError(f"--memory must be a size such as 500MB or 2GiB; got {text!r}")
    number, prefix, is_binary = size.groups()
    return {"memory": float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")}


def take_device(name: str, source: object = None, resumed: Path | None = None) -> "torch.device":
    """The device for --device, which the user is told."""
    from torchbounds.devices import describe
    from torchbounds.engine.opening import choose_device

    device = choose_device(name, source, resumed)
    output.note(f"device: {describe(device)}")
    return device


def given(context: Context) -> set[str]:
    """The parameters that were on the command line."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name != "DEFAULT"}


def asks_only_for_the_result(context: Context, *commands: str) -> bool:
    """Whether --run DIR --resume stands alone, and one of these commands finished that run."""
    from torchbounds.runs.folder import Run

    if given(context) - {"as_json"} != {"run", "resume"}:
        return False
    run = Run(Path(context.params["run"]))
    if not (run.finished and run.settings().command in commands):
        return False
    run.require_undamaged()
    return True


def names_in(entries: list[str] | None) -> list[str]:
    return [name.strip() for entry in entries or () for name in entry.split(",")]
