PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PACK := build/gpu-check.pyz
# It asks for an older transformers and pandas, so pip cannot take it from the lock file.
KVPRESS := kvpress==0.5.5

.PHONY: demo test check lint pytest test-slurm test-server soak bench gpu-pack gpu-check install lock

demo: $(INSTALLED)
	$(BIN)/python run.py experiment=demo

test: lint pytest

check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not pretrained" @tests/core.txt

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-slurm: $(INSTALLED)
	$(BIN)/pytest --slurm -m slurm

test-server: $(INSTALLED)
	$(BIN)/pytest --llama-server tests/server/test_llama_server.py

soak: $(INSTALLED)
	$(BIN)/pytest --soak tests/endurance

# Takes over two hours on two cores. BENCH='--only decode' picks some; BENCH=--help lists them.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(BENCH)

# For a machine with no network. GPU_PACK='--python 3.12' names its Python.
gpu-pack: $(INSTALLED)
	$(BIN)/python -m scripts.gpu_pack --out $(PACK) $(GPU_PACK)

# Installs and downloads nothing. It takes its packages from .venv, or else from the pack, or else from $(PYTHON).
# GPU_CHECK=--help lists its flags.
gpu-check:
ifneq ($(wildcard $(INSTALLED)),)
	$(BIN)/python -m benchmarks.gpu_check $(GPU_CHECK)
else ifneq ($(wildcard $(PACK)),)
	$(PYTHON) $(PACK) --source . $(GPU_CHECK)
else
	$(PYTHON) -m benchmarks.gpu_check $(GPU_CHECK)
endif

install: $(INSTALLED)

# pip would compile on one core. Like pip, this passes over the files that packages ship for other Pythons.
# Packages' own tests are never imported, and only a few of transformers' models are.
$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' \
		|| { echo "Python 3.11 to 3.13 is needed: make $(MAKECMDGOALS) PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	@echo "Installing the locked versions; this takes a few minutes, once."
	$(BIN)/pip install --quiet --quiet --no-compile --requirement requirements.lock
	$(BIN)/pip install --quiet --quiet --no-compile --no-deps $(KVPRESS)
	$(BIN)/pip install --quiet --quiet --no-deps --editable .
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/(tests|transformers/models)/' .venv/lib harness || true
	touch $@

# Records what .venv holds. Builds such as +cpu and CUDA's own packages are left for pip to pick on each machine.
# Triton must be the version that torch's CUDA build requires.
lock:
	$(BIN)/pip freeze --exclude-editable --exclude kvpress | sed 's/+.*//' | grep -viE '^(nvidia-|cuda-)' \
		| sed 's/^triton=.*/&; sys_platform == "linux"/' > requirements.lock
