"""Input and company that nobody plans for: huge numbers and texts, stray bytes, and code that exits or never ends."""

import codecs
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import harness
from harness.files import writing as appending
from harness.prompts.templates import encoding
from harness.prompts.templates import jinja as step_limit
from tests.config.test_sweep import cells
from tests.driving import run_folder, write_prompts
from tests.internals import Encoder
from tests.models import save

QUICK = ("prompts.message=Hi", "sampling.max_new_tokens=2")


@pytest.mark.parametrize(
    "overrides",
    [
        "sampling.samples=100001",
        "sampling.num_beams=1001",
        "task=recall task.trials=100001",
        "task=recall task.distances=[10000001]",
        "task=recall task.distances=[1000000] task.trials=101",
        "task=speed task.lengths=[10000001]",
        f"task=speed task.lengths=[{','.join(map(str, range(1, 1002)))}]",
        "prompts=needles prompts.lengths=[10000001]",
        "cache=snapkv cache.pooling=10003",
        "cache=snapkv cache.ratio=0.5 cache.window=1000000001",
        "cache=sink cache.ratio=0.5 cache.schedule=after_prompt cache.sinks=1000000001",
        *(f"cache={cache} cache.budget={10**30}" for cache in ("sink", "recompute", "h2o", "kvzip")),
    ],
    ids=lambda overrides: overrides[:60],
)
def test_a_number_past_its_limit_is_refused_before_anything_runs(overrides):
    with pytest.raises(harness.InputError, match=r"(at most|limit is) [\d,]+\.$") as refusal:
        cells(*overrides.split())
    assert overrides.split()[-1].partition("=")[0] in str(refusal.value)


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro twice(n) %}{% if n %}{{ twice(n - 1) }}{{ twice(n - 1) }}{% endif %}{% endmacro %}{{ twice(60) }}",
    ],
)
def test_a_template_that_never_ends_is_stopped(run, tmp_path, monkeypatch, endless):
    monkeypatch.setattr(step_limit, "_MOST_STEPS", 10_000)
    (tmp_path / "endless.jinja").write_text(endless + "{{ messages[-1].content }}")
    tracer = sys.gettrace()
    with pytest.raises(harness.InputError, match=r"endless.jinja failed: it took over 10,\d+ steps"):
        run(*QUICK, "template=jinja", f"template.path={tmp_path / 'endless.jinja'}")
    assert sys.gettrace() is tracer


@pytest.fixture(scope="module")
def encoder(tiny_folder):
    return Encoder(AutoTokenizer.from_pretrained(tiny_folder))


@given(
    st.lists(st.sampled_from(["the ", "harbour", " ", "\n", "é", "雪", "12"]), min_size=1, max_size=9),
    st.integers(1, 99),
)
def test_the_first_tokens_are_those_of_the_whole_text(encoder, pieces, count):
    text = "".join(pieces) * 900
    assert encoder.first_tokens(text, count) == encoder.opening(text)[:count]


def test_scoring_encodes_only_the_start_of_a_large_text(run, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_MOST_CHARACTERS", 10_000)
    (tmp_path / "large.txt").write_text("The ferry left the harbour. " * 5000)
    results = run("task=score", "task.max_tokens=100", "task.score_from=50", f"prompts.path={tmp_path / 'large.txt'}")
    assert (len(results.tokens), results.turns["finish_reason"].item()) == (50, "length")


@pytest.mark.parametrize(
    "large",
    [
        {"turns": ["ferry " * 2000]},
        {"turns": ["Hi", "ferry " * 2000]},
        {"messages": [{"role": role, "content": "ferry " * 700} for role in ("system", "user", "assistant", "user")]},
    ],
    ids=["first turn", "later turn", "history"],
)
def test_a_prompt_past_the_limit_is_refused_before_anything_runs(run, tmp_path, monkeypatch, loads, large):
    monkeypatch.setattr(encoding, "_MOST_CHARACTERS", 10_000)
    prompts = write_prompts(tmp_path / "large.jsonl", {"id": "large", **large})
    with pytest.raises(harness.InputError, match=r"The prompt large has [\d,]+ characters, and at most 10,000 are"):
        run(f"prompts.path={prompts}", "prompts.recorded=history" if "messages" in large else "seed=0")
    assert (loads, list(tmp_path.glob("out*"))) == ([], [])


@pytest.mark.parametrize("words", [["prompts.message=caf@"], ["--message", "caf@"], ["out=caf@"], ["report", "caf@"]])
def test_bytes_that_are_not_utf8_are_named(cli, words):
    status, _, error = cli(*(os.fsdecode(word.encode().replace(b"@", b"\xe9")) for word in words))
    assert status == 2 and "caf?' has bytes that are not UTF-8" in error


def test_python_callers_are_told_of_such_bytes_too():
    for settings in (["prompts.message=caf\udce9"], {"message": "caf\udce9"}):
        with pytest.raises(harness.InputError, match="not UTF-8"):
            harness.run(settings)


@pytest.mark.parametrize(
    ("name", "code", "override", "status"),
    [
        ("on_import", "sys.exit(0)", "metrics=MODULE.measure", 2),
        ("in_metric", "def measure(answer): sys.exit(0)", "metrics=MODULE.measure", 1),
        ("in_cache", "class Own(PromptScored):\n def score(self, prompt): sys.exit(0)", "cache._target_=MODULE.Own", 1),
    ],
)
def test_code_that_exits_is_a_failure_with_its_line(cli, tmp_path, monkeypatch, name, code, override, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"exits_{name}.py").write_text(f"import sys\nfrom harness.cache import PromptScored\n{code}\n")
    small = ["cache.budget=4"] if "cache" in override else []
    found, *printed = cli(*QUICK, override.replace("MODULE", f"exits_{name}"), *small)
    said = "".join("".join(printed).split())
    assert (found, "calledsys.exit(0)" in said, f"exits_{name}.py,line" in said) == (status, True, True)
    assert (tmp_path / "out" / "summary.csv").exists() == (status == 1)


@pytest.mark.usefixtures("unrendered_charts")
def test_every_table_with_letters_beyond_ascii_has_the_mark_that_excel_needs(run):
    results = run(*QUICK, "cache=full,sink", "cache.budget=8", "cache.name='café'", "runner.report=true")
    files = {file: file.read_bytes() for file in results.path.rglob("*.csv")}
    wide = [file for file, data in files.items() if not data.removeprefix(codecs.BOM_UTF8).isascii()]
    assert {"summary.csv", "comparison.csv", "metrics.csv"} <= {file.name for file in wide}
    assert all(files[file].startswith(codecs.BOM_UTF8) for file in wide)
    assert pd.read_csv(results.path / "summary.csv").columns[0] == "run_id"
    assert (run(*QUICK).path / "summary.csv").read_bytes().startswith(b"run_id")


def test_a_journal_is_synced_soon_after_a_turn_and_not_for_each(run, monkeypatch):
    for thread in threading.enumerate():  # an earlier test's timer would sync this one's journal
        if isinstance(thread, threading.Timer):
            thread.cancel()
            thread.join()
    appending.sync()
    timers, synced = [], []
    monkeypatch.setattr(appending, "_sync_later", lambda: timers.append(appending.sync))
    monkeypatch.setattr(appending, "sync", lambda: None)  # for the timers of earlier tests
    results = run("prompts.limit=3", "sampling.max_new_tokens=2")
    assert 1 <= len(timers) < len(results.turns)
    monkeypatch.undo()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    appending.sync()
    assert (run_folder(results) / "journal.jsonl").stat().st_ino in synced


def test_a_library_call_leaves_the_process_as_it_found_it(tiny_folder, tmp_path):
    program = f"""
        import ctypes, gc, logging, os, random, signal, sys
        import numpy, rich.style, torch, transformers  # importing rich draws a random number
        import harness

        class Watched(ctypes.CDLL):
            def mallopt(self, *arguments):
                raise AssertionError("malloc's thresholds cannot be put back")

        def state():
            return (
                gc.get_threshold(), gc.isenabled(), gc.get_freeze_count(), os.getcwd(), sys.gettrace(),
                [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
                logging.root.level, list(logging.root.handlers), transformers.logging.get_verbosity(),
                transformers.logging.is_progress_bar_enabled(), torch.get_num_threads(), torch.get_default_dtype(),
                torch.is_grad_enabled(), torch.get_rng_state().tolist(), random.getstate(),
                numpy.random.get_state()[1].tolist(), numpy.geterr(),
            )

        ctypes.CDLL = Watched
        before = state()
        results = harness.run([*{QUICK}, "model.name={tiny_folder}", "sampling.temperature=1", "out={tmp_path}"])
        assert results.summary["status"].item() == "done", results.summary["error"].item()
        changed = [number for number, (old, new) in enumerate(zip(before, state())) if old != new]
        assert not changed, changed
    """
    ended = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stderr


def test_threads_that_load_at_once_answer_as_alone_and_keep_the_default_dtype(tmp_path):
    folder = save(tmp_path)
    settings = [
        {"model.name": folder, "model.device": "cpu", "model.dtype": dtype} for dtype in ("bfloat16", "float32")
    ]

    def answer(own):
        return harness.ChatModel(own).chat("Hello", max_new_tokens=8)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, settings * 2))
    assert torch.get_default_dtype() == torch.float32
    assert together == list(map(answer, settings)) * 2


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.usefixtures("no_table_files")
def test_a_callers_default_dtype_changes_no_number(run, monkeypatch, kernels):
    # Since the test takes monkeypatch, each run loads the model afresh.
    caches = ("cache=full,sink,h2o,kvzip,expected_attention", "cache.budget=12", "runner.compare=true")
    settings = ("prompts.limit=1", "sampling.max_new_tokens=3", "sampling.temperature=1", f"model.kernels={kernels}")
    usual = run(*caches, *settings)
    for default in (torch.float64, torch.bfloat16):
        torch.set_default_dtype(default)
        try:
            other = run(*caches, *settings)
            assert torch.get_default_dtype() == default
        finally:
            torch.set_default_dtype(torch.float32)
        assert other.summary["error"].dropna().tolist() == [], default
        assert other.tokens["nll"].tolist() == pytest.approx(usual.tokens["nll"].tolist(), abs=1e-5), default
        assert other.comparison["kl"].tolist() == pytest.approx(usual.comparison["kl"].tolist(), abs=1e-5), default
