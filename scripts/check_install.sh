#!/usr/bin/env bash
# Installs the last commit into a new venv outside the checkout, with its dependencies, and runs the demo there.
#   wheel    from a wheel
#   git      from the checkout's git URL
#   oldest   with the oldest version of each requirement, and then runs the tests that need no real model
# PYTHON names the interpreter.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv venv
PATH=$scratch/venv/bin:$PATH
git clone --quiet "$checkout" source
pip() { python -m pip --quiet --quiet "$@"; }

case ${1:-} in
    wheel)
        pip wheel --no-deps ./source
        pip install harness-*.whl
        ;;
    git)
        pip install "git+file://$checkout"
        ;;
    oldest)
        pip install uv
        uv pip compile --quiet --resolution lowest-direct \
            --extra={lora,int8,joblib,slurm,optuna} source/pyproject.toml > oldest.txt
        pip install --requirement oldest.txt './source[dev]'
        ;;
    *)
        echo "Usage: $0 wheel|git|oldest" >&2
        exit 2
        ;;
esac

python --version
python -m pip freeze | grep -E '^(torch|transformers|numba)=='
harness experiment=demo
if [ "$1" = oldest ]; then
    cd source
    OMP_NUM_THREADS=1 pytest --quiet --numprocesses 2 --dist worksteal -m 'not pretrained'
fi
