"""The built package, away from the checkout. `scripts/check_install.sh` installs its dependencies afresh too."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness import InputError
from harness import devices as free_memory
from harness import devices as meters
from harness.engine.cpu_kernels import openmp
from harness.errors import require_extra
from tests.driving import manifest, tokens_by_turn

ROOT = Path(__file__).parents[1]


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *words, "--no-deps", "--no-index"], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("harness", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip("wheel", "--no-build-isolation", "--wheel-dir", source, source)
    return next(source.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_source(wheel):
    files = (path for name in ("harness", "configs") for path in (ROOT / name).rglob("*.*"))
    names = (path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts)
    expected = {f"harness/{name.removeprefix('harness/')}" for name in names}
    assert "harness/py.typed" in expected
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_the_installed_command_runs_the_demo_with_a_user_s_option(wheel, tiny_folder, tmp_path):
    place = {"base": tmp_path / "venv", "platbase": tmp_path / "venv"}
    venv.create(place["base"])
    scripts, packages = (Path(sysconfig.get_path(name, "venv", place)) for name in ("scripts", "purelib"))
    pip("--python", scripts / "python", "install", wheel)
    # A folder that is named so lends its packages, but not its link to the checkout.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "mine" / "model").mkdir(parents=True)
    (tmp_path / "mine" / "model" / "tiny.yaml").write_text(f"name: {tiny_folder}\ndevice: cpu\n")
    words = ["experiment=sink_vs_full", "--config-dir", "mine", "model=tiny", "model.kernels=torch", "prompts.limit=2"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([scripts / "harness", *words], cwd=tmp_path, env=environment, check=True)
    (out,) = (tmp_path / "outputs").iterdir()
    assert pd.read_csv(out / "comparison.csv")["cache"].tolist() == ["window", "sink"]
    assert (out / "report.html").is_file()
    assert any(packages.glob("harness/runner/__pycache__/*"))


def test_every_package_that_is_imported_is_required(wheel):
    imported = set()
    for node in (node for file in (ROOT / "harness").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    (built,) = metadata.distributions(path=[str(wheel)])
    required = {canonicalize_name(Requirement(line).name) for line in built.requires}
    required |= {"optuna"}  # its sweeper picks the version
    required |= {"kvpress"}  # it is installed apart, with --no-deps
    owners = metadata.packages_distributions()
    # flash-attn is built against the user's own torch and CUDA, and a run that asks for it says how.
    foreign = imported - sys.stdlib_module_names - {"harness", "flash_attn"}
    assert {name for name in foreign if required.isdisjoint(map(canonicalize_name, owners[name]))} == set()


def test_no_module_imports_an_extra_as_it_loads():
    optional = {"peft", "torchao", "datasets", "jieba", "rouge", "openai", "mlflow", "optuna", "cloudpickle"}
    optional |= {"bitsandbytes", "kvpress"}
    for file in (ROOT / "harness").rglob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", node.names[0].name).partition(".")[0]
                assert package not in optional, file


def test_the_install_check_has_a_job_for_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    jobs = runpy.run_path(str(ROOT / "scripts" / "check_extras.py"))["JOBS"]
    assert set(jobs) == set(extras) - {"dev", "bench"}


def test_a_user_s_folder_does_not_pass_for_an_extra(tmp_path, monkeypatch):
    (tmp_path / "absent_library").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(
        InputError, match=r"prompts\.dataset needs the extra datasets\. .* pip install '\.\[datasets\]'"
    ):
        require_extra("absent_library", "datasets", "prompts.dataset")


def test_a_system_without_linux_s_files_and_calls_gives_the_same_tokens(run, monkeypatch, tmp_path):
    sweep = (
        "cache=full,sink",
        "cache.budget=16",
        "prompts.limit=2",
        "sampling.max_new_tokens=6",
        "runner.compare=true",
    )
    expected = run(*sweep)
    monkeypatch.setattr(openmp, "HAS_TEAM", False)
    monkeypatch.setattr(meters, "sys", type("System", (), {"platform": "darwin"}))
    monkeypatch.delattr(meters, "ctypes")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    for module, name in ((meters, "_STATUS"), (meters, "_CLEAR_REFS"), (free_memory, "_OWN_GROUPS")):
        monkeypatch.setattr(module, name, tmp_path / "absent" / name)
    results = run(*sweep)
    assert (manifest(results)["compute_path"], tokens_by_turn(results)) == ("torch", tokens_by_turn(expected))
    assert (results.turns["peak_memory_bytes"] > 1e8).all()
