"""Answer files as FastChat's judge reads them: one for each run, named by its model id."""

import datetime
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath

from harness.errors import InputError
from harness.files.text import text_sha256
from harness.records import TurnRecord
from harness.results.collection import Results
from harness.store.saved_run import SavedRun
from harness.wording import Note

_LONGEST_NAME = 100


def answer_files(results: Results, note: Note, notice: str) -> dict[str, str]:
    """Gives the text of each run's answer file, by the file's name.

    The judge reads every line of a file as an answer, so the notice has no place in one.
    """
    files = {}
    for run in results.runs:
        label = results.labels[run.run_id]
        if not run.task.answers_prompts:
            note(f"Warning: {label} is left out, since its task is {run.task.kind}.")
            continue
        cut = sum(not turn.is_answered for turn in run.turns)
        if cut:
            note(f"Warning: {label}: {cut} turns overflowed the context, and the judge will see them empty or cut.")
        model_id = _model_id(run, label)
        # In ASCII, since FastChat opens the file in the machine's own encoding.
        files[f"{model_id}.jsonl"] = "".join(json.dumps(answer) + "\n" for answer in _answers(run, model_id))
    if not files:
        raise InputError(f"{results.path} holds no finished run of task=generate, so there are no answers to export.")
    return files


def _model_id(run: SavedRun, label: str) -> str:
    """Names a run for the judge. The name ends in the run's id, by which the scores find their way back."""
    words = re.sub(r"[^A-Za-z0-9.]+", "_", f"{PurePath(run.manifest.model).name} {label}").strip("_.")
    return f"{words[:_LONGEST_NAME]}-{run.saved_id}"


def _answers(run: SavedRun, model_id: str) -> Iterator[dict[str, object]]:
    by_prompt: dict[str, dict[int, list[TurnRecord]]] = defaultdict(lambda: defaultdict(list))
    for turn in run.turns:
        by_prompt[turn.prompt_id][turn.sample_index].append(turn)
    for prompt_id, samples in by_prompt.items():
        yield {
            "question_id": int(prompt_id) if samples[0][0].numeric_id else prompt_id,
            "answer_id": text_sha256(f"{run.saved_id} {prompt_id}")[:22],
            "model_id": model_id,
            "choices": [
                # FastChat strips its own answers too.
                {"index": index, "turns": [turn.parts.final_response.strip() for turn in turns]}
                for index, turns in sorted(samples.items())
            ],
            "tstamp": datetime.datetime.fromisoformat(str(run.manifest.ended)).timestamp(),
        }
