#!/usr/bin/env bash
# Installs the last commit into a new venv outside the checkout, and runs the demo and each extra's main job there.
#   wheel    from a wheel
#   git      from a git URL
#   both     from a wheel and then from a git URL, in one venv
#   oldest   with the oldest version of each requirement. It runs the demo, and the tests that need no real model
# Further arguments are overrides for the demo. PYTHON names the interpreter.
set -euo pipefail
route=${1:-}
if [[ ! $route =~ ^(wheel|git|both|oldest)$ ]]; then
    echo "Usage: $0 wheel|git|both|oldest [OVERRIDE...]" >&2
    exit 2
fi
demo=(harness experiment=demo "${@:2}")

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'echo "The check failed. Its venv and results are in $scratch." >&2' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv venv
PATH=$scratch/venv/bin:$PATH
git clone --quiet "$checkout" source
git_url=git+file://localhost$scratch/source  # an older pip refuses "NAME @ URL" if the URL has no host

pip() { python -m pip --quiet --quiet "$@"; }
check_extras() { python "$checkout/scripts/check_extras.py" "$@"; }

install_and_run_demo() {
    pip install --no-compile "$@"
    python --version
    python -m pip freeze | grep -E '^(harness|torch|transformers|numba)[= ]'
    "${demo[@]}"
}

if [ "$route" = oldest ]; then
    pip install uv
    uv pip compile --quiet --resolution lowest-direct \
        --extra={lora,int8,bitsandbytes,datasets,longbench,kvpress,server,mlflow,joblib,slurm,optuna} source/pyproject.toml > oldest.txt
    install_and_run_demo --requirement oldest.txt './source[dev]'
    pip install --no-deps kvpress==0.5.5
    (cd source && OMP_NUM_THREADS=1 pytest --quiet --numprocesses 2 --dist worksteal -m 'not pretrained')
else
    if [ "$route" = git ]; then
        origin=$git_url
    else
        pip wheel --no-deps ./source
        origin=file://$(echo "$scratch"/harness-*.whl)
    fi
    install_and_run_demo "harness @ $origin"
    check_extras missing
    check_extras alone "$origin"
    if [ "$route" = both ]; then
        origin=$git_url
        pip uninstall --yes harness
        install_and_run_demo "harness @ $origin"
    fi
    check_extras together "$origin"
fi

trap - EXIT
rm -rf "$scratch"
echo "The check passed."
