import json
import re
import shutil

import pytest

import harness
from tests.conftest import UNADORNED
from tests.driving import write_prompts
from tests.server.mock import MockServer

QUESTIONS = [
    {"id": number, "category": "writing" if number % 2 else "stem", "turns": [f"Question {number}?", "Go on."]}
    for number in range(8)
]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def set_answers(run, answer):
    """Puts `answer(prompt_id, turn)` in place of the tiny model's noise."""
    turns = read_lines(run.path / "journal.jsonl")
    changes = [{"response": answer(turn["prompt_id"], turn["turn"]), "finish_reason": "eos"} for turn in turns]
    write_lines(
        run.path / "journal.jsonl", [turn | new | {"parsed": None} for turn, new in zip(turns, changes, strict=True)]
    )


def sweep(tiny_folder, out, *overrides):
    model = [f"model.name={tiny_folder}", "model.device=cpu", "sampling.max_new_tokens=1"]
    return harness.run([*model, f"out={out}", *UNADORNED, *overrides])


def by_quality(request):
    """A judge that goes by the last `quality N` of each answer."""
    sides = [re.findall(r"quality (\d+)", side) for side in request.prompt.split("VERSUS")]
    first, second = int(sides[0][-1]), int(sides[-1][-1])
    if len(sides) == 1:
        return f"It is as good as it says. [[{first}]]"
    return "Alike. [[C]]" if first == second else f"One is better. [[{'A' if first > second else 'B'}]]"


@pytest.fixture(autouse=True)
def undrawn(no_page):
    pass


@pytest.fixture(scope="session")
def three_runs(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("to_judge")
    prompts = write_prompts(folder / "prompts.jsonl", *QUESTIONS)
    results = sweep(tiny_folder, folder / "out", f"prompts.path={prompts}", "cache=full,sink,window", "cache.budget=16")
    qualities = {
        "full": lambda number: 5,
        "sink": lambda number: 6 + number % 3,
        "window": lambda number: 4 + number % 3,
    }
    for run in results.runs:
        cache = run.manifest.cache
        set_answers(run, lambda name, turn, cache=cache: f"{cache} {turn}: quality {qualities[cache](int(name))}")
    return results.path


@pytest.fixture
def folder(three_runs, tmp_path):
    """Eight prompts of two turns. `full` has quality 5, `sink` 6 to 8, and `window` 4 to 6."""
    return shutil.copytree(three_runs, tmp_path / "answers")


@pytest.fixture
def prompts_file(tmp_path):
    """Prompts of our own, in the layout of FastChat's."""
    records = []
    for name, sides in (
        ("single-v1", [""]),
        ("single-math-v1", [""]),
        ("pair-v2", ["_a", "_b"]),
        ("pair-math-v1", ["_a", "_b"]),
    ):
        for suffix, turns in (("", [""]), ("-multi-turn", ["_1", "_2"])):
            shown = (" ".join(f"{{question{turn}}} {{answer{side}{turn}}}" for turn in turns) for side in sides)
            references = "".join(f"REFERENCE {{ref_answer_{number + 1}}} " for number in range(len(turns)))
            template = (references if "math" in name else "") + " VERSUS ".join(shown)
            records.append({"name": name + suffix, "system_prompt": f"Be {name}{suffix}.", "prompt_template": template})
    return write_lines(tmp_path / "judge_prompts.jsonl", records)


@pytest.fixture
def server():
    with MockServer(by_quality, kind="openai") as server:
        yield server


@pytest.fixture
def keys(server, prompts_file):
    return ["judge.name=Wise-1", f"judge.url={server.url}", f"judge.prompts={prompts_file}"]
