"""torchbounds audit"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from torchbounds.cli import options, output

if TYPE_CHECKING:
    from torch import Tensor

    from torchbounds.design import Design
    from torchbounds.priors import Prior


def command(
    run: Annotated[Path, Argument(help="A run folder.")],
    horizon: options.Horizon = None,
    likelihood: options.Likelihood = None,
    noise: options.Noise = None,
    design: options.DesignKind = None,
    radius: options.Radius = None,
    method: options.Method = None,
    features: Annotated[
        int | None,
        Option(
            "--features",
            min=1,
            max=64,
            help="How many of the features to play on.  [default: 1 or 2]",
        ),
    ] = None,
    tasks: Annotated[
        int, Option("--tasks", min=1, max=16, help="How many tasks or classes to play on.")
    ] = 2,
    as_printed: Annotated[
        bool,
        Option("--as-printed", help="Audit the paper's printed lasso bound, which should fail."),
    ] = False,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Set the bound beside the regret that an adversary can force on the real learner.

    The learner is computed exactly, so it plays on a few of the weights. A violation gives
    exit status 1.
    """
    from torchbounds.audit import record, trials
    from torchbounds.bounds.plan import row_axes
    from torchbounds.bounds.regret import regret_bound
    from torchbounds.cli import building
    from torchbounds.runs import ownership, stored

    origin = stored.Stored.read(run)
    if not as_printed:
        ownership.require_replaceable(origin.folder, "audit.json", "audit.png")
    flags = {"horizon": horizon, "likelihood": likelihood, "noise": noise, "radius": radius}
    chosen, level = building.design_from(origin, {}, None, design=design, method=method, **flags)
    has_tasks = row_axes(origin.prior, chosen) == 2
    if as_printed and (origin.prior.family != "laplace" or chosen.kind != "ball" or has_tasks):
        raise ValueError("--as-printed needs a laplace prior, the ball design and no softmax")
    # The game is no larger than the weights that the run was tuned on, if it says.
    *own_tasks, own_features = origin.document.row_shape or [tasks, 64]
    if has_tasks:
        shape = min([tasks, *own_tasks]), min(features or 1, own_features)
    else:
        shape = 1, min(features or 2, own_features)

    def bound(prior: "Prior", theta: "Tensor", design: "Design") -> "Tensor":
        return regret_bound(prior, theta, design, method=level).value

    with output.status() as say:
        say("searching for the largest regret")
        played = trials.play(origin.prior, chosen, shape, seed=seed)
        result = played.judge(_printed_lasso if as_printed else bound)
    result |= {
        "method": "printed lasso" if as_printed else level,
        "shape": list(played.theta.shape[1:]),
    }
    result["assumptions"] = stored.assumptions(chosen, level) | {"horizon": played.horizons[-1]}
    result["summary"] = _summary(result)
    if not as_printed:
        record.save(origin.folder, result)
    if as_json:
        output.show_json(result)
    else:
        _show(result, None if as_printed else origin.folder / "audit.png")
    if result["violations"]:
        raise Exit(1)


def _printed_lasso(prior: Any, theta: "Tensor", design: Any) -> "Tensor":
    from torchbounds.numerics.tensors import centered
    from torchbounds.paper import lasso_regret

    curvature = design.likelihood._curvature() * design.radius.square()
    offset = centered(theta, prior.loc)
    return lasso_regret(offset, design.horizon, curvature, prior.scale, as_printed=True).value


def _summary(result: dict[str, Any]) -> str:
    weights = " × ".join(map(str, result["shape"]))
    return (
        f"The regret passed the {result['method']} bound in {result['violations']} of "
        f"{result['trials']} trials on {weights} of the weights, and reached "
        f"{result['tightness']:.1%} of it."
    )


def _show(result: dict[str, Any], plot: Path | None) -> None:
    from torchbounds.runs.readable import assumptions_in_words

    closest, skipped = result["closest"], result["unresolved"]
    inaccurate = f"{skipped} trials whose regret could not be integrated accurately"
    output.show_result(
        ("Audit", result["summary"]),
        ("Closest", "regret {regret:.6g}, bound {bound:.6g}, at T = {horizon}".format(**closest)),
        ("Not counted", inaccurate if skipped else None),
        ("Assumptions", assumptions_in_words(result["assumptions"])),
        ("Plot", plot),
    )
