"""torchbounds tune CHECKPOINTS --base FILE"""

import contextlib
from pathlib import Path

from typer import Context

from torchbounds.cli import options, output
from torchbounds.engine.ranks import Ranks, torchrun_job
from torchbounds.runs import folder
from torchbounds.runs.lock import locked
from torchbounds.runs.readable import Readable

_OWN = {
    "weights",
    "base",
    "rank",
    "key",
    "max_steps",
    "device",
    "memory",
    "run",
    "resume",
    "as_json",
}


def command(context: Context) -> None:
    from torchbounds.nn.finetunes.job import tune

    asked, others = context.params, options.given(context) - _OWN
    if flags := [flag.opts[0] for flag in context.command.params if flag.name in others]:
        raise ValueError(f"{' and '.join(flags)} cannot be used with --base")
    if not asked["weights"]:
        raise ValueError("--base needs the checkpoints: files, a folder or a glob")
    device, run = options.take_device(asked["device"]), asked["run"] and Path(asked["run"])
    with contextlib.ExitStack() as stack:
        distributed = stack.enter_context(torchrun_job(device))
        ranks = Ranks.current(distributed, device)
        path = stack.enter_context(folder.or_new(run, "network", ranks.from_leader))
        stack.enter_context(locked(path, ranks.from_leader))
        say = stack.enter_context(output.status())
        tuned = tune(
            asked["base"],
            asked["weights"],
            **{name: asked[name] for name in ("rank", "key", "max_steps", "resume")},
            **options.memory_option(asked["memory"]),  # type: ignore[arg-type]
            run=path,
            device=device,
            distributed=distributed,
            progress=lambda step, value: say(
                f"tuning in {path}: step {step}, objective {value:.9g}"
            ),
            status=lambda line: say(f"{line}, in {path}"),
        )
    if ranks.leads:
        _show(tuned, path, asked["as_json"])


def show_run(path: Path, as_json: bool) -> None:
    from torchbounds.nn.finetunes.result import TunedNetwork

    _show(TunedNetwork.load(folder.Run(path)), path, as_json)


def _show(tuned: Readable, path: Path, as_json: bool) -> None:
    if as_json:
        result = folder.Run(path).result().model_dump(exclude={"history"})
        output.show_json(result | {"prior": {"family": "network"}, "run": str(path)})
    else:
        output.show_result(tuned, ("Run", path))
