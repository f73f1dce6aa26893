import json
import os
import platform
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check import command, machine, plan, proofs, random_model, timings
from benchmarks.gpu_check.plan import SMALL, Contender, Step
from benchmarks.gpu_check.targets import describe_target, targets
from harness.cache import H2O
from harness.cache.paged.attention import FusedPrefillAttention
from harness.engine import loaded_model
from harness.engine.backends.graphs import DecodeGraphs
from scripts import gpu_pack
from tests.driving import pretend_gpus
from tests.simulated import DEVICE, simulated

PYTHON = "{}.{}".format(*platform.python_version_tuple())


def link_packages(folder, names):
    folder.mkdir()
    for package in map(metadata.distribution, names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(package.locate_file(top))


def test_the_check_needs_nothing_that_the_pack_lacks(tmp_path):
    pytest.importorskip("triton")
    on_machine = gpu_pack.with_dependencies(gpu_pack.ON_THE_MACHINE, (), {})
    link_packages(tmp_path / "bare", [*on_machine, *gpu_pack.packed_versions(PYTHON, platform.machine())])
    gpu_pack.copy_source(tmp_path)
    with (tmp_path / "harness/engine/gpu_kernels/check.py").open("a") as at_load:  # it is slow, and has its own tests
        at_load.write("first_fault = lambda *arguments: None\n")
    # -S hides every other package, here and in the worker.
    check = [sys.executable, "-S", "-m", "benchmarks.gpu_check", "--small", "--only", "timed", "3 x 100", "tests"]
    ended = subprocess.run(check, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "bare"}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    steps = json.loads((tmp_path / "outputs/gpu-check.json").read_text())["steps"]
    assert {name: step["status"] for name, step in steps.items() if step["cases"]} == {
        "machine": "measured",
        "stock, the timed model": "passed",
        "speed at 3 x 100 tokens": "measured",
        "tests": "skipped",
    }
    assert steps["machine"]["cases"]["software"]["numba"] is None
    assert steps["stock, the timed model"]["cases"]["graphs at load"]["status"] == "skipped"
    assert steps["speed at 3 x 100 tokens"]["cases"]["full"]["attention"] == "triton"


def test_a_pack_runs_its_source_on_its_packages_and_leaves_nothing_behind(tmp_path):
    files = {"packages/pytest.py": "packed = 5", "source/benchmarks/gpu_check.py": "import pytest; exit(pytest.packed)"}
    for name, text in (files | {"source/benchmarks/__init__.py": ""}).items():
        (tmp_path / "pack" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pack" / name).write_text(text)
    (tmp_path / "scratch").mkdir()

    def run(python):
        gpu_pack.archive(tmp_path / "pack", python, platform.machine(), tmp_path / "check.pyz")
        variables = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
        return subprocess.run([sys.executable, tmp_path / "check.pyz"], env=variables, capture_output=True, text=True)

    assert run(PYTHON).returncode == 5
    assert f"make gpu-pack GPU_PACK='--python {PYTHON} " in run("3.9").stderr
    assert not any((tmp_path / "scratch").iterdir())


def test_a_pack_that_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_pack, "_MOST_BYTES", 100)
    (tmp_path / "pack").mkdir()
    with pytest.raises(SystemExit, match="must stay under"):
        gpu_pack.archive(tmp_path / "pack", PYTHON, "x86_64", tmp_path / "check.pyz")
    assert not (tmp_path / "check.pyz").exists()


def step(name, *arguments, **options):
    return Step(name, f"tests.gpu_check_steps:{name.split()[0]}", arguments, **options)


def checked(out, steps, seconds=60):
    code = command.check(SMALL, steps, out, seconds, None)
    return code, json.loads(out.read_text())["steps"]


def test_a_step_that_crashes_fails_alone_and_the_next_has_a_new_process(tmp_path):
    code, steps = checked(tmp_path / "out.json", [step(name) for name in ("passes", "raises", "dies", "passes again")])
    assert (code, [entry["status"] for entry in steps.values()]) == (1, ["passed", "failed", "failed", "passed"])
    assert "illegal memory access" in steps["raises"]["reason"]
    assert "exit code 7" in steps["dies"]["reason"]
    assert steps["passes"]["cases"]["one"]["pid"] != steps["passes again"]["cases"]["one"]["pid"]


def test_the_deadline_stops_a_step_whose_cases_are_saved_already(tmp_path, monkeypatch):
    out = tmp_path / "out.json"
    # Time stands still until the step hangs.
    clock = SimpleNamespace(monotonic=lambda: 100 * (out.exists() and '"two"' in out.read_text()))
    for module in ("command", "worker"):
        monkeypatch.setattr(f"benchmarks.gpu_check.{module}.time", clock)
    code, steps = checked(out, [step("passes"), step("hangs", out), step("passes again")])
    assert (code, [entry["status"] for entry in steps.values()]) == (1, ["passed", "left out", "left out"])
    saved = steps["hangs"]["cases"]["two"]["saved"]
    assert (saved["status"], saved["cases"]) == ("left out", {"one": {"status": "passed"}})


def test_skipped_tests_are_not_counted_as_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    steps = []
    for name, bodies in {"skips": ["pytest.skip()"], "mixed": ["pass", "pytest.skip()", "assert 0"]}.items():
        tests = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
        (tmp_path / f"test_{name}.py").write_text("\n".join(["import pytest", *tests]))
        steps.append(replace(plan.steps(SMALL)[-1], name=name, arguments=(tmp_path / f"test_{name}.py",)))
    _, steps = checked(tmp_path / "out.json", steps)
    assert [entry["status"] for entry in steps.values()] == ["skipped", "failed"]
    assert [case["status"] for case in steps["mixed"]["cases"].values()] == ["passed", "skipped", "failed"]


def cases_of(function, *arguments):
    cases = {}
    function(cases.__setitem__, *arguments)
    return cases


def test_the_full_form_is_refused_without_a_gpu(monkeypatch):
    pretend_gpus(monkeypatch, 0)
    (case,) = cases_of(machine.describe, plan.FULL).values()
    assert case["status"] == "failed"
    assert "Add --small" in case["note"]


@pytest.fixture
def model(monkeypatch):
    """Every step gets it. torch's attention stands in for the kernel, which is slow here and has its own tests."""
    monkeypatch.setattr(loaded_model, "use_fast_paths", lambda *arguments: ())
    model = random_model.RandomModel(SMALL.proved, "float32", "cpu")
    model.default.kernel = "triton"
    monkeypatch.setattr(proofs, "_caches", lambda budget: {"h2o": H2O(budget=budget)})
    for module in (proofs, timings):
        monkeypatch.setattr(module, "load", lambda *arguments: model)
        monkeypatch.setattr(module, "release", lambda: None)
    return model


class WithWrongKeys(FusedPrefillAttention):
    def decode(self, plan, layer, queries, keys, values):
        return super().decode(plan, layer, queries, -keys, values)


def test_a_wrong_kernel_fails_the_proofs(model):
    for status in ("passed", "failed"):
        assert cases_of(proofs.kernel_against_torch, SMALL, "float32")["h2o"]["status"] == status
        assert cases_of(proofs.against_stock, SMALL, SMALL.proved, "float32")["logits"]["status"] == status
        model.default.attention = WithWrongKeys()


def test_a_graph_that_keeps_its_first_inputs_fails_the_proof(model, monkeypatch):
    with simulated(monkeypatch) as simulation:
        with model.as_stock():
            model.default = simulation.backend_for(model.module)
        model.module, model.device, model.default.graphs = model.default._model, DEVICE, DecodeGraphs(DEVICE)
        case = cases_of(proofs.graphs_against_plain_steps, SMALL, "float32")["h2o"]
        assert (case["status"], case["replays"] > 0) == ("passed", True)
        replay = DecodeGraphs._replay
        monkeypatch.setattr(DecodeGraphs, "_replay", lambda self, graph, inputs: replay(self, graph, graph.inputs))
        assert cases_of(proofs.graphs_against_plain_steps, SMALL, "float32")["h2o"]["status"] == "failed"


def test_a_timing_falls_back_on_the_rows_that_fit(model, monkeypatch):
    stock_step_s = timings._stock_step_s

    def cramped(model, start, text, rows, steps):
        if rows > 2:
            raise torch.OutOfMemoryError("CUDA")
        return stock_step_s(model, start, text, rows, steps)

    monkeypatch.setattr(timings, "_stock_step_s", cramped)
    cases = cases_of(timings.decoding, SMALL, 3, 44, [Contender(name) for name in (plan.STOCK, "full", "sink")])
    assert [(case["rows"], len(case["step_s"])) for case in cases.values()] == [(2, SMALL.rounds)] * 3
    assert "at the 2 rows that fit" in cases["full"]["note"]
    assert cases["full"]["step_bytes"] - cases["sink"]["step_bytes"] == 2 * (44 - 40) * model.loaded.token_bytes


def test_each_target_is_met_missed_or_not_measured():
    def timed(rows, **milliseconds):
        step = {"status": "measured", "rows": rows, "step_bytes": 81e9}
        return {"cases": {name: step | {"step_s": [ms / 1e3] * 3} for name, ms in milliseconds.items()}}

    steps = {
        "machine": {"cases": {"bandwidth": {"status": "measured", "bytes_per_s": 3e12}}},
        plan.timing_name(1, 300): timed(1, full=7, sink=7.1, **{plan.STOCK: 22}),
        plan.timing_name(1, 16_000): timed(1, full=8, sink=7, **{plan.STOCK: 22}),
        plan.timing_name(32, 16_000): timed(31, full=36),
    }
    found = targets(plan.FULL, steps)
    assert [target["is_met"] for target in found] == [True, None, False, False, False, None, True, *[None] * 4]
    assert "at 31 x 16000 tokens (32 rows did not fit) is 1.333" in describe_target(found[3])
