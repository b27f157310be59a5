#!/usr/bin/env bash
# Runs exported code in Pyro, NumPyro, PyMC, Bambi, Stan and brms, as well as torch and
# scikit-learn. Each samples the exports of several fits, and must reproduce our posterior.
#
#   scripts/test_exports.sh [FOLDER [PYTEST ARGUMENTS]]
#
# The libraries go into FOLDER, apart from your environment, and are kept for the next run.
# Stan and brms come from conda-forge through micromamba; without it, their tests are skipped.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-${XDG_CACHE_HOME:-$HOME/.cache}/torchbounds-exports}
shift || true
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)
cd "$project"

[ -d "$folder/py" ] || python3 -m venv "$folder/py"
# The ArviZ that Bambi brings does not load with matplotlib 3.11.
"$folder/py/bin/pip" install --quiet --constraint scripts/constraints.txt --editable . \
    pyro-ppl numpyro pymc bambi scikit-learn scipy "numpy>=2" "matplotlib<3.11" pytest hypothesis
# -rP prints how far each sampler's draws were from our posterior.
suite=("$folder/py/bin/python" -m pytest -rfsP tests/export "$@")

if ! command -v micromamba >/dev/null; then
    echo "micromamba was not found, so Stan and brms are not tested" >&2
    exec "${suite[@]}"
fi
create=(micromamba create --yes --quiet -c conda-forge)
[ -d "$folder/stan" ] || "${create[@]}" -p "$folder/stan" cmdstan
# conda-forge's rstan does not load with a later RcppParallel.
[ -d "$folder/r" ] || "${create[@]}" -p "$folder/r" \
    r-brms r-jsonlite r-bh r-rcppeigen "r-rcppparallel<5.1.10"
# Activating the first environment sets CMDSTAN and its compilers, whose -O2 would only slow us.
BRMS_ENVIRONMENT="$folder/r" exec micromamba run -p "$folder/stan" \
    env -u CXXFLAGS -u CPPFLAGS "${suite[@]}"
