#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
# Triton 3.6, which comes with torch 2.11, lays a tile out in another way, so both are tested.
if [ "$(uname)" = Linux ] && [ ! -d .venv/oldest-triton ]; then
  .venv/bin/python -m pip install --quiet --no-deps --target .venv/oldest-triton triton==3.6.0
fi
.venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal --quiet "$@"
