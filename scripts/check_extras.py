"""Runs each extra's main job on a tiny model. `check_install.sh` calls this in its new venv, outside the checkout.

missing           No extra is installed, and each job must be refused with the name of its extra.
alone ORIGIN      Installs one extra at a time from the URL ORIGIN, runs its job, and removes it again.
together ORIGIN   Installs all of them, and runs every job.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement
from safetensors.numpy import save_file

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = CHECKOUT / "tests" / "formats" / "1" / "model"
SHORT = ["prompts.limit=2", "sampling.max_new_tokens=4", "runner.report=false"]
TINY = [f"model.name={MODEL}", "model.device=cpu", "model.kernels=torch", *SHORT]
TWO_RUNS = ["-m", "cache=full,sink", "cache.budget=16"]
SEARCH = ["sampling.temperature=interval(0.5,1.5)", "objective=mean_nll", "hydra.sweeper.n_trials=2"]
# The arguments of `harness`, by extra. They name the files of `write_inputs`, and {url} is the mock server's.
JOBS = {
    "lora": [*TINY, "model.adapters=[adapter]"],
    "int8": [*TINY, "model.load_8bit=true"],
    "bitsandbytes": [*TINY, "model.load_4bit=true"],
    "datasets": [*TINY, "prompts.dataset=data_set"],
    "longbench": [*TINY, "prompts=longbench", "prompts.path=dureader.jsonl", "prompts.protocol_dir=protocol"],
    "kvpress": [*TINY, "cache=kvpress", "cache.press._target_=kvpress.KeyDiffPress", "cache.ratio=0.5"],
    "server": [*SHORT, "model=server", "model.name=mock", "model.url={url}"],
    "mlflow": ["export", "saved", "--format", "mlflow", "--to", "tracker"],
    "joblib": [*TWO_RUNS, *TINY, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "slurm": [*TWO_RUNS, *TINY, "hydra/launcher=submitit_local"],
    "optuna": [*TINY, "hydra/sweeper=optuna", *SEARCH],
}


def write_json(name: str, value: object) -> None:
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value) + "\n")


def write_inputs() -> None:
    adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    write_json("adapter/adapter_config.json", adapter)
    config = json.loads((MODEL / "config.json").read_text())
    weights = {}
    for layer in range(config["num_hidden_layers"]):
        module = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        weights[f"{module}.lora_A.weight"] = np.full((2, config["hidden_size"]), 0.1, np.float32)
        weights[f"{module}.lora_B.weight"] = np.full((config["hidden_size"], 2), 0.1, np.float32)
    save_file(weights, "adapter/adapter_model.safetensors")

    write_json("data_set/test.jsonl", {"question": "What is 2 + 2?", "answer": "4"})

    # This set's score needs both of the extra's libraries.
    write_json("dureader.jsonl", {"dataset": "dureader", "context": "天是蓝的", "input": "什么", "answers": ["蓝的"]})
    write_json("protocol/dataset2prompt.json", {"dureader": "{context}\n{input}"})
    write_json("protocol/dataset2maxlen.json", {"dureader": 4})

    subprocess.run(["harness", *TINY, "out=saved"], check=True, stdout=subprocess.DEVNULL)


def pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--quiet", *arguments], check=True)


def install(extras: Collection[str], origin: str) -> None:
    pip("install", "--no-compile", f"harness[{','.join(extras)}] @ {origin}")
    if "kvpress" in extras:
        pip("install", "--no-compile", "--no-deps", "kvpress==0.5.5")


def installed_packages() -> set[str]:
    importlib.invalidate_caches()
    return {distribution.name for distribution in metadata.distributions()}


def run_job(extra: str) -> subprocess.CompletedProcess[str]:
    mock = importlib.import_module("mock")
    with mock.MockServer() as server:
        arguments = [argument.format(url=server.url) for argument in JOBS[extra]]
        return subprocess.run(["harness", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def report(subject: str, passed: bool, details: str) -> bool:
    if passed:
        print(f"ok      {subject}", flush=True)
    else:
        print(f"FAILED  {subject}\n{details}", flush=True)
    return passed


def job_runs(extra: str, how_installed: str) -> bool:
    done = run_job(extra)
    passed = done.returncode == 0 and "Traceback" not in done.stdout
    return report(f"{extra} runs, installed {how_installed}", passed, done.stdout)


def job_is_refused(extra: str) -> bool:
    done = run_job(extra)
    passed = done.returncode != 0 and f"'.[{extra}]'" in done.stdout and "Traceback" not in done.stdout
    return report(f"{extra} is asked for when it is missing", passed, done.stdout)


def no_extra_is_installed() -> bool:
    requirements = map(Requirement, metadata.requires("harness") or [])
    optional = {requirement.name for requirement in requirements if requirement.marker}
    # A new venv has setuptools, and torch requires it.
    found = [name for name in sorted(optional - {"setuptools"}) if any(metadata.distributions(name=name))]
    return report("no package of an extra is installed", not found, ", ".join(found))


def job_runs_alone(extra: str, origin: str) -> bool:
    before = installed_packages()
    install([extra], origin)
    passed = job_runs(extra, "alone")
    pip("uninstall", "--yes", *installed_packages() - before)
    return passed


def main() -> None:
    sys.path.append(str(CHECKOUT / "tests" / "server"))
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.chdir(tempfile.mkdtemp(dir=Path.cwd()))
    write_inputs()
    match sys.argv[1:]:
        case ["missing"]:
            outcomes = [no_extra_is_installed(), *map(job_is_refused, JOBS)]
        case ["alone", origin]:
            outcomes = [job_runs_alone(extra, origin) for extra in JOBS]
        case ["together", origin]:
            install(JOBS, origin)
            outcomes = [job_runs(extra, "with the others") for extra in JOBS]
        case _:
            sys.exit(__doc__)
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
