"""SIGKILL in the middle of each kind of work. A moment is a number of function calls, so no clock decides it."""

import collections
import os
import pkgutil
import random
import shutil
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest

import harness
from harness.runner.recorder import Worker
from tests.driving import tokens_by_turn, write_prompts
from tests.runner.test_shares import work_as
from tests.server.mock import MockServer

QUESTIONS = [[f"The ferry left the harbour {number} times. Why?", "Go on."] for number in range(8)]
LOCAL = ("model.device=cpu", "sampling=nucleus", "sampling.max_new_tokens=6", "runner.batch_size=2")
SAVES_TURN = "harness.runner.recorder:append_turn"
SAVES_VERDICT = "harness.commands.judging.ledger:append_verdict"
COMPRESSES = "harness.engine.backends.packed:compress"
# A kill's phase is that of the first of these files that has a frame on the stack.
PHASES = {"compression.py": "compressing", "journal.py": "journalling", "scheduler.py": "generating"}
PHASES |= {"served.py": "asking a server"}
REPEATED = ["run_id", "prompt_id", "turn", "response", "finish_reason", "context_tokens", "cache_bytes"]


def kill_later(function, number, calls, phase_file):
    """For a new process: it dies so many calls after `function` is entered for the `number`th time."""
    module_name, name = function.split(":")
    module = pkgutil.resolve_name(module_name)
    original, entered = getattr(module, name), 0

    def count_down(frame, event, argument):
        nonlocal calls
        calls -= event in ("call", "c_call")
        if calls < 0:
            calls = sys.maxsize  # or another thread would write too
            files = {Path(entry.filename).name for entry in traceback.extract_stack(frame)}
            phase_file.write_text(next((PHASES[file] for file in PHASES if file in files), "elsewhere"))
            os.kill(os.getpid(), signal.SIGKILL)

    def entering(*arguments):
        nonlocal entered
        entered += 1
        if entered == number:
            sys.setprofile(count_down)
        return original(*arguments)

    setattr(module, name, entering)


def whole_lines(out, name):
    texts = {path: path.read_bytes() for path in out.glob(f"runs/*/{name}")}
    return {path: text[: text.rfind(b"\n") + 1] for path, text in texts.items()}


def line_count(files):
    return sum(text.count(b"\n") for text in files.values())


@pytest.fixture
def kill(start, tmp_path, record_property):
    """Kills a command again and again. Whenever it has little left, `finish` completes and checks it, and clears up."""

    def kill(words, out, kills, function, most_calls, lines, finish):
        name = "verdicts.jsonl" if function == SAVES_VERDICT else "journal.jsonl"
        moments, phases, phase_file = random.Random(0), collections.Counter(), tmp_path / "phase"
        for number in range(1, kills + 1):
            before, entries = whole_lines(out, name), moments.randint(2, 5)
            prepare = partial(kill_later, function, entries, moments.randrange(most_calls), phase_file)
            status, printed = start(*words, prepare=prepare).wait()
            assert (status, "Error" in printed) == (-signal.SIGKILL, False), printed
            phases[phase_file.read_text()] += 1
            after = whole_lines(out, name)
            assert all(after[path].startswith(text) for path, text in before.items())
            if function != COMPRESSES:
                assert line_count(after) >= line_count(before) + entries - 1
            assert len(harness.load(out).turns) == line_count(whole_lines(out, "journal.jsonl"))
            if number == kills or lines - line_count(after) < 8:
                finish(lambda after=after: all(path.read_bytes().startswith(text) for path, text in after.items()))
        record_property("kills while", dict(phases))
        return phases

    return kill


@pytest.fixture
def kill_sweep(kill, tmp_path):
    def kill_sweep(overrides, kills, function, most_calls):
        prompts, out = write_prompts(tmp_path / "prompts.jsonl", *QUESTIONS), tmp_path / "out"
        overrides = [*overrides, f"prompts.path={prompts}", "runner.report=false", "runner.compare=false"]
        unbroken = harness.run([*overrides, f"out={tmp_path / 'unbroken'}"])

        def finish(has_kept_all):
            resumed = harness.run([*overrides, f"out={out}"])
            assert has_kept_all()
            assert tokens_by_turn(resumed) == tokens_by_turn(unbroken)
            assert resumed.turns[REPEATED].equals(unbroken.turns[REPEATED])
            shutil.rmtree(out)

        return kill(["-m", *overrides, f"out={out}"], out, kills, function, most_calls, len(unbroken.turns), finish)

    return kill_sweep


def test_while_generating(kill_sweep, tiny_folder, soak):
    sweep = [*LOCAL, f"model.name={tiny_folder}", "cache=full,sink", "cache.budget=24"]
    phases = kill_sweep(sweep, 55 if soak else 2, SAVES_TURN, 12000)
    assert phases["generating"] > 0.7 * phases.total()


def test_while_compressing(kill_sweep, tiny_folder, soak):
    sweep = [*LOCAL, f"model.name={tiny_folder}", "cache=knorm,kvzip", "cache.ratio=0.5"]
    phases = kill_sweep(sweep, 15 if soak else 1, COMPRESSES, 200)
    assert phases["compressing"] == phases.total()


def test_while_talking_to_a_server(kill_sweep, soak):
    with MockServer() as server:
        sweep = ["model=server", f"model.url={server.url}", "model.name=small", "sampling.temperature=0,1"]
        phases = kill_sweep([*sweep, "runner.batch_size=3"], 15 if soak else 1, SAVES_TURN, 300)
    assert phases["asking a server"] + phases["journalling"] > 0.7 * phases.total()


def test_while_judging(kill, run, tmp_path, no_page, soak):
    answers = run(f"prompts.path={write_prompts(tmp_path / 'prompts.jsonl', *QUESTIONS)}", "sampling.max_new_tokens=2")
    rubric, out = tmp_path / "rubric.txt", shutil.copytree(answers.path, tmp_path / "judged")
    rubric.write_text("Rate the answer to {question}, such as [[5]]: {answer}")
    with MockServer(lambda request: f"[[{len(request.prompt) % 9 + 1}]]") as server:
        keys = ["judge.name=wise", f"judge.url={server.url}", f"judge.rubric={rubric}"]
        unbroken = harness.judge(shutil.copytree(answers.path, tmp_path / "unbroken"), keys)
        requests = len(server.requests)

        def finish(has_kept_all):
            left = requests - line_count(whole_lines(out, "verdicts.jsonl"))
            assert harness.judge(out, keys).judge.equals(unbroken.judge)
            assert has_kept_all()
            assert 0 < left < requests == line_count(whole_lines(out, "verdicts.jsonl"))
            shutil.rmtree(out)
            shutil.copytree(answers.path, out)

        kill(["judge", out, *keys], out, 15 if soak else 1, SAVES_VERDICT, 100, requests, finish)


def work_until_killed(worker, overrides, kill):
    if kill:
        kill_later(SAVES_TURN, *kill)
    work_as(worker, overrides)
    os._exit(0)


def test_of_random_workers_that_share_a_run(start, tiny_folder, tmp_path, soak):
    """Of three workers that run at once, two are to die. The third takes over what they had claimed."""
    prompts, out = write_prompts(tmp_path / "prompts.jsonl", *QUESTIONS * 3), tmp_path / "out"
    sweep = [*LOCAL, f"model.name={tiny_folder}", f"prompts.path={prompts}", "runner.report=false"]
    unbroken = tokens_by_turn(harness.run([*sweep, f"out={tmp_path / 'unbroken'}"]))
    moments, kills = random.Random(0), 0
    while kills < (50 if soak else 1):
        survivor, commands = moments.randrange(3), []
        for number in range(3):
            kill = number != survivor and (moments.randint(1, 2), moments.randrange(3000), tmp_path / "phase")
            worker = Worker(number, count=3, on_machine=3, launch=str(kills))
            commands.append(start(prepare=partial(work_until_killed, worker, [*sweep, f"out={out}"], kill)))
        statuses = [command.wait()[0] for command in commands]
        assert (statuses[survivor], set(statuses) <= {0, -signal.SIGKILL}) == (0, True)
        kills += statuses.count(-signal.SIGKILL)
        ((path, before),) = whole_lines(out, "journal.jsonl").items()
        assert tokens_by_turn(harness.run([*sweep, f"out={out}"])) == unbroken
        assert (path.read_bytes().startswith(before), path.read_bytes().count(b"\n")) == (True, len(unbroken))
        shutil.rmtree(out)
