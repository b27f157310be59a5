#!/usr/bin/env bash
# Checks and times torchbounds on a GPU in under 8 minutes, and writes runs/gpu-check.md as it goes.
# --device cpu rehearses at a small size. Set PYTHON to use an environment that is set up already.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${PYTHON:-}" ] || scripts/setup.sh
exec "${PYTHON:-.venv/bin/python}" -m scripts.gpu.report "$@"
