"""What a run's files must hold, so that a damaged one is named before anything relies on it.

A form is a type, a test, `[form]` for a list, or a dictionary of forms. There a key that ends in
"?" may be absent or null, and "*" stands for every key. Keys that are not listed are ignored.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchbounds.io.atomic import read_json
from torchbounds.likelihoods import LIKELIHOODS


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _number_or_null(value: Any) -> bool:
    return value is None or _number(value)


def _count(value: Any) -> bool:
    return isinstance(value, int) and value > 0


def _array(value: Any) -> bool:
    return bool(value) and all(map(_array, value)) if isinstance(value, list) else _number(value)


def _one_of(*choices: Any) -> Any:
    return lambda value: value in choices


_DIGESTS = {"sha256?": {"*": str}}  # of the files that go with this one, by their names
_PRIOR = {"family": str, "parameters": dict}
_LIKELIHOOD = {"likelihood": _one_of(*LIKELIHOODS)}
_DESIGN = _LIKELIHOOD | {
    "design": _one_of("ball", "standardized", "inputs"),
    "method": _one_of("closed", "exact", "tight"),
    "horizon": _array,
    "radius?": _array,
}
_FIT = {
    "features": [str],
    "task": [str],
    "target?": str,
    "classes?": [str],
    "categories": {"*": lambda levels: levels is None or conforms(levels, [str])},
    "covariates?": [str],
    "weight_scale?": _number,
    "formula?": {
        "text": str,
        "standard_error?": str,
        "weights?": str,
        "groups": [[str]],
        "scalings": {"*": lambda pair: conforms(pair, [_number]) and len(pair) == 2},
    },
    "noise?": _number,
    "noise_spread": _number,
    "units": _one_of("table", "standardized"),
}
_SEARCH = {"converged": bool, "message": str, "rows": _count, "warnings": [str]}
_TUNED = _SEARCH | {
    "prior": _PRIOR,
    "objective": _number,
    "initial": _number,
    "boundary": [str],
    "steps": int,
    "history?": [float],
    "weights?": {"edges": [_number], "counts": [_number], "zeros": _number, "total": _number},
    "curves?": {"*": {"points": [[_number]], "tuned": int, "entries": int}},
}
_RANKED = {"name": str, "difference": _number, "standard_error": _number_or_null}
_EVALUATED = {"rows": _count, "mean": _array, "max": _array}
_ONE_SETTING = {
    "mean": _number,
    "max": _number,
    "quantiles": {"*": _number},
    "cvar": _number,
    "tail": _number,
    "worst": [{"row": int, "bound": _number}],
}
_FITTED = _SEARCH | {
    **_DIGESTS,
    "log_loss": _number,
    "tasks": _count,
    "choices": [str],
    "history?": [float],
    "coefficients?": {"*": {"estimate": _number, "standard_error": _number_or_null}},
    "spreads?": {"*": {"*": dict.fromkeys(["estimate", "low", "high"], _number_or_null)}},
    "task_intervals?": {
        "names": [str],
        "departures?": bool,
        "weights": {"*": {"low": [_number], "median": [_number], "high": [_number]}},
    },
    "calibration?": {
        "rows": int,
        "bins": [{"predicted": _number, "observed": _number}],
        "coverage": [{"level": _number, "covered": _number}],
    },
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "tune": {"objective": str},
    "rank": {"priors": [str]},
    "evaluate": {"grid": {"*": [_number]}, "tail": _number},
}
_RESULTS: dict[str, dict[str, Any]] = {
    "tune": _TUNED,
    "rank": _TUNED | {"held_out_rows": _count, "ranking": [_TUNED | _RANKED | {"held_out": float}]},
    "fit": _FITTED,
}
_OTHERS: dict[str, dict[str, Any]] = {
    "comparison.json": {"verdict": str, "results": [_RANKED | {"log_loss": _number}]},
    "audit.json": {
        "summary": str,
        "violations": int,
        "curve": {"horizon": [_number], "regret": [float], "bound": [float]},
    },
}
NAMES = "settings.json", "result.json", *_OTHERS


def read(path: Path) -> dict[str, Any]:
    """One of `NAMES` in a run folder, or a ValueError that names it."""
    document = read_json(path)
    if path.name == "settings.json":
        require(path, document, {"command": str})
        form = _SETTINGS.get(document["command"], {})
    elif path.name != "result.json":
        form = _OTHERS[path.name]
    elif not (settings := path.with_name("settings.json")).exists():
        form = {"rows": _count}
    elif (asked := read(settings))["command"] == "evaluate":
        form = _EVALUATED | (_over(asked["grid"]) if asked["grid"] else _ONE_SETTING)
    else:
        form = _RESULTS.get(asked["command"], {})
    require(path, document, form)
    return document


def _over(grid: dict[str, list[float]]) -> dict[str, Any]:
    def has_its_shape(value: Any, axes: tuple[list[float], ...] = (*grid.values(),)) -> bool:
        if not axes:
            return _number(value)
        whole = isinstance(value, list) and len(value) == len(axes[0])
        return whole and all(has_its_shape(part, axes[1:]) for part in value)

    best = {"parameters": dict, "mean": _number}
    return {"grid": _one_of(grid), "mean": has_its_shape, "max": has_its_shape, "best": best}


def require_assumptions(path: Path, document: dict[str, Any]) -> None:
    """Those of a `prior.json`. Only a prior that was fitted, or written by hand, has no design."""
    others = {"row_shape?": [_count], "fit?": _FIT}
    require(path, document, {"assumptions": dict} | others | _DIGESTS)
    facts = document["assumptions"]
    form = _DESIGN if "design" in facts or "horizon" in facts else _LIKELIHOOD if facts else {}
    if "design" in facts and facts.get("likelihood") in ("linear", "smooth"):
        form = form | {"noise" if facts["likelihood"] == "linear" else "curvature": _array}
    require(path, document, {"assumptions": form})


def require(path: Path, value: Any, form: Any) -> None:
    for fault in _faults(value, form, ""):
        raise ValueError(f"{path} is damaged: {fault}")


def conforms(value: Any, form: Any) -> bool:
    return not any(_faults(value, form, ""))


def _faults(value: Any, form: Any, place: str) -> Iterator[str]:
    if isinstance(form, dict) and isinstance(value, dict):
        parts = dict.fromkeys(value, form["*"]) if "*" in form else form
        for name, part in parts.items():
            key = name if "*" in form else name.removesuffix("?")
            if key == name and key not in value:
                yield f"it lacks the key {f'{place}.{key}'.lstrip('.')!r}"
            elif key == name or value.get(key) is not None:
                yield from _faults(value[key], part, f"{place}.{key}")
    elif isinstance(form, list) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _faults(item, form[0], f"{place}[{index}]")
    elif isinstance(form, dict | list) or not _fits(value, form):
        yield f"{place.lstrip('.') or 'it'} cannot be {value!r:.60}"


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, type):
        return isinstance(value, int | float if form is float else form)
    return form(value)
