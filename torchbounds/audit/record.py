"""An audit's files in the run folder: audit.json, audit.png and TensorBoard curves."""

import io
from pathlib import Path
from typing import Any

from torchbounds import runs
from torchbounds.io import atomic
from torchbounds.runs.events import Events

_INCHES, _DOTS = (6.4, 4.0), 120


def save(folder: Path, result: dict[str, Any]) -> None:
    picture, curve = _plot(result), result["curve"]
    atomic.write_bytes(folder / "audit.png", picture)
    with Events(folder, "audit") as events:
        for horizon, regret, bound in zip(
            curve["horizon"], curve["regret"], curve["bound"], strict=True
        ):
            events.scalars({"regret/largest": regret, "regret/bound": bound}, horizon)
        events.image("regret/audit", picture, *(round(side * _DOTS) for side in _INCHES))
    runs.documents.Audit(**result).write(folder / "audit.json")


def _plot(result: dict[str, Any]) -> bytes:
    from matplotlib.figure import Figure

    figure, curve = Figure(_INCHES, layout="constrained"), result["curve"]
    axes = figure.subplots()
    axes.plot(curve["horizon"], curve["bound"], "s-", label=f"{result['method']} bound")
    axes.plot(curve["horizon"], curve["regret"], "o--", label="largest regret found")
    axes.set(xscale="log", xlabel="horizon T", ylabel="nats")
    axes.set_title(f"{result['violations']} violations in {result['trials']} trials")
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DOTS)
    return buffer.getvalue()
