"""After each fault there is a clear message, no finished turn is lost, and the same command goes on."""

import collections
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pandas as pd
import psutil
import pytest

import harness
from tests.driving import tokens_by_turn
from tests.internals import PackedBackend, recorder
from tests.processes import journalled, journals, obey_permissions

SWEEP = ("cache=full,sink", "cache.budget=24", "seed=0,1", "sampling=nucleus", "prompts.limit=6")
SWEEP += ("sampling.max_new_tokens=8", "runner.batch_size=2", "model.device=cpu", "runner.report=false")
TURNS = 44
REPEATED = ["run_id", "response", "finish_reason", "context_tokens", "prefill_tokens", "cache_bytes", "evicted_tokens"]


class Sweep:
    def __init__(self, overrides, out, unbroken):
        self.out, self.unbroken = out, unbroken
        self.overrides = [*overrides, f"out={out}"]
        self.words = ["-m", *self.overrides]

    def require_resumes(self):
        before = journals(self.out)
        resumed = harness.run(self.overrides)
        assert all(journals(self.out)[run_id].startswith(text) for run_id, text in before.items())
        self.require_whole(resumed)

    def require_whole(self, results):
        assert set(results.summary["status"]) == {"done"}
        assert tokens_by_turn(results) == tokens_by_turn(self.unbroken)
        assert pd.read_parquet(self.out / "turns.parquet")[REPEATED].equals(self.unbroken.turns[REPEATED])
        assert pd.read_csv(self.out / "comparison.csv")["kl"].tolist() == pytest.approx(self.unbroken.comparison["kl"])


@pytest.fixture(scope="module")
def unbroken(tiny_folder, tmp_path_factory):
    return harness.run([*SWEEP, f"model.name={tiny_folder}", f"out={tmp_path_factory.mktemp('unbroken')}"])


@pytest.fixture
def sweep(tiny_folder, tmp_path, unbroken):
    return Sweep([*SWEEP, f"model.name={tiny_folder}"], tmp_path / "out", unbroken)


def wait_until(command, condition):
    while command.process.is_alive() and not condition():
        time.sleep(0.001)


def at_turn(number, action):
    """For a new process: `action` happens once so many turns are journalled."""
    append, written = recorder.append_turn, []

    def counting(run, record):
        append(run, record)
        written.append(record)
        if len(written) == number:
            action()

    recorder.append_turn = counting


def signal_at_turn(turn, number):
    signal.signal(number, signal.SIG_DFL)  # the tests may be under nohup
    at_turn(turn, partial(os.kill, os.getpid(), number))


def phase_of(out):
    turns = journalled(out)
    if turns < TURNS:
        return "generating" if turns else "adding runs"
    return "writing tables" if any(out.glob("*turns.*")) else "comparing"


def test_kills_at_random_moments(sweep, start, soak, record_property):
    """A moment is drawn from the time that a sweep spends writing. A sweep that ends is checked, and begun again."""
    moments, phases, kills = random.Random(0), collections.Counter(), 100 if soak else 3
    if soak:
        sweep.words.append("runner.report=true")
    command = start(*sweep.words)
    wait_until(command, sweep.out.exists)
    began = time.monotonic()
    assert command.wait()[0] == 0
    span = time.monotonic() - began
    shutil.rmtree(sweep.out)
    while phases.total() < kills:
        before, marker = journals(sweep.out), sweep.out.parent / "began"
        marker.unlink(missing_ok=True)
        command = start(*sweep.words, prepare=partial(mark_beginning, marker))
        wait_until(command, marker.exists)
        command.process.join(span * moments.random() ** 2)
        command.process.kill()
        status, printed = command.wait()
        assert (status in (0, -signal.SIGKILL), "Error" in printed) == (True, False), printed
        assert all(journals(sweep.out)[run_id].startswith(text) for run_id, text in before.items())
        if status:
            phases[phase_of(sweep.out)] += 1
        if any(sweep.out.glob("runs/*/manifest.json")):
            assert len(harness.load(sweep.out).turns) == journalled(sweep.out)
        if (sweep.out / "summary.csv").exists():
            sweep.require_resumes()
            shutil.rmtree(sweep.out)
    sweep.require_resumes()
    record_property("kills while", dict(phases))


def mark_beginning(marker):
    from harness.commands.executor import Executor

    open_folder = Executor.open_folder
    Executor.open_folder = lambda self: marker.touch() or open_folder(self)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_scheduler_s_signal(sweep, start, number):
    status, printed = start(*sweep.words, prepare=partial(signal_at_turn, 17, number)).wait()
    assert (status, "Traceback" in printed) == (128 + number, False)
    assert f"Stopped early. The finished turns are in {sweep.out}\nTo go on: harness -m cache=" in printed
    summary = pd.read_csv(sweep.out / "summary.csv")
    assert (summary["status"].tolist(), summary["turns"].sum()) == (["done", "interrupted", "pending", "pending"], 17)
    sweep.require_resumes()


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_quota_that_tears_a_journal_line(sweep, start):
    status, printed = start(*sweep.words, prepare=partial(limit_files, 10_000)).wait()
    assert (status, "Traceback" in printed, "failed" in printed) == (1, False, False)
    assert "Its tables are not up to date.\nTo go on: " in printed
    assert printed.endswith("journal.jsonl cannot be written: File too large.\n")
    assert 0 < len(harness.load(sweep.out).turns) < TURNS
    sweep.require_resumes()


def test_a_disk_that_fills_at_any_point(sweep, cli, soak):
    """On a file system of its own, which grows by a page after each failure."""
    sweep.out.mkdir()
    if not soak or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", sweep.out]).returncode:
        pytest.skip("needs --soak, and the right to mount a tmpfs")
    try:
        for size in range(4, 4000, 4):
            subprocess.run(["mount", "-o", f"remount,size={size}k", sweep.out], check=True)
            before = journals(sweep.out)
            status, _, printed = cli(*sweep.words)
            assert all(journals(sweep.out)[run_id].startswith(text) for run_id, text in before.items())
            if not status:
                break
            if "This sweep needs at least" in printed:
                assert (status, journals(sweep.out)) == (2, before)
                continue
            assert (status, "failed" in printed) == (1, False)
            assert printed.endswith("No space left on device.\n"), printed
        assert size > 100
        sweep.require_whole(harness.load(sweep.out))
    finally:
        subprocess.run(["umount", sweep.out], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="gives up root's rights in Linux's way")
def test_a_read_only_folder_is_read_and_not_resumed(sweep, start, stop_after, tmp_path):
    with stop_after(30):
        harness.run(sweep.overrides)
    subprocess.run(["chmod", "-R", "a-w", sweep.out], check=True)
    try:
        status, printed = start(*sweep.words, prepare=obey_permissions).wait()
        assert (status, printed.endswith("Permission denied. Name another folder by out=DIR.\n")) == (2, True)
        verify = ("rerun", sweep.out, "--verify", f"out={tmp_path / 'again'}", "runner.compare=false")
        status, printed = start(*verify, prepare=obey_permissions).wait()
        assert (status, printed.endswith("Verdict: identical\n")) == (0, True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", sweep.out], check=True)
    sweep.require_resumes()


def test_a_damaged_line_is_named_with_a_remedy_that_works(sweep, cli):
    shutil.copytree(sweep.unbroken.path, sweep.out)
    journal = min(sweep.out.glob("runs/*/journal.jsonl"))
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([*lines[:4], b"\0" * 50 + lines[4][50:], *lines[5:]]))
    status, _, printed = cli("resume", sweep.out)
    assert (status, f"{journal}, line 5 is damaged" in printed, "Delete that line and" in printed) == (2, True, True)
    journal.write_bytes(b"".join(lines[:4]))
    sweep.require_resumes()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_checkpoint(sweep, cli, stop_after, tiny_folder, tmp_path, name):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    sweep.overrides.append(f"model.name={model}")
    with stop_after(17):
        harness.run(sweep.overrides)
    whole = (model / name).read_bytes()
    (model / name).write_bytes(whole[: len(whole) // 2])
    status, _, printed = cli(*sweep.words, f"model.name={model}", f"out={tmp_path / 'new'}")
    assert (status, f"{model} cannot be loaded: {name} is damaged" in printed) == (2, True), printed
    status, _, printed = cli("resume", sweep.out)
    assert (status, f"The model in {model} has changed" in printed, journalled(sweep.out)) == (2, True, 17)
    (model / name).write_bytes(whole)
    sweep.require_resumes()


def starve():
    """The system refuses the next steps their memory."""
    forward = PackedBackend.forward
    PackedBackend.forward = lambda self, feeds: (bytearray(2**32), forward(self, feeds))[1]
    limit = psutil.Process().memory_info().vms + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not hold a process to RLIMIT_AS")
def test_memory_that_runs_out_in_a_run(sweep, start):
    status, printed = start(*sweep.words, prepare=partial(at_turn, 17, starve)).wait()
    assert (status, "Traceback" in printed, journalled(sweep.out) >= 17) == (1, False, True)
    assert printed.count("Memory ran out. Lower runner.batch_size.") >= 3
    sweep.require_resumes()


def test_memory_that_runs_out_in_the_tables(sweep, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("harness.analysis.table_files.tokens_in_parts", lambda *arguments: bytearray(2**60))
        status, _, printed = cli(*sweep.words)
    assert (status, "To go on: " in printed, printed.endswith("Error: Memory ran out.\n")) == (1, True, True)
    assert journalled(sweep.out) == TURNS
    sweep.require_resumes()


def close_pipe(stream):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, stream)


@pytest.mark.parametrize("stream", [1, 2], ids=["output", "errors"])
def test_a_pipe_that_closes(sweep, start, stream):
    words = [*sweep.words, "runner.stream=true", "runner.batch_size=1", "runner.compare=false"]
    status, printed = start(*words, prepare=partial(at_turn, 17, partial(close_pipe, stream))).wait()
    assert (status, "Traceback" in printed, "Exception" in printed) == (1, False, False)
    assert ("To go on: " in printed) == (stream == 1)
    assert 17 <= len(pd.read_parquet(sweep.out / "turns.parquet")) == journalled(sweep.out) < TURNS
    assert tokens_by_turn(harness.resume(sweep.out, ["runner.stream=false"])) == tokens_by_turn(sweep.unbroken)
