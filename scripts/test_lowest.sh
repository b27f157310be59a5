#!/usr/bin/env bash
# Runs the tests with each dependency at the floor that pyproject.toml gives it. Arguments go to
# pytest. The environment is .venv-lowest, or $VENV. torch is as in constraints.txt, or $TORCH.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv-lowest}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" - >"$venv/lowest.txt" <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        name, floor = requirement.split(">=")
        if name != "torch":
            print(f"{name}=={floor}")
PYTHON
if [ -n "${TORCH:-}" ]; then echo "torch==$TORCH"; else cat scripts/constraints.txt; fi >>"$venv/lowest.txt"
"$venv/bin/python" -m pip install --quiet --constraint "$venv/lowest.txt" --editable ".[test]"
"$venv/bin/python" -m pytest --quiet "$@"
