"""Builds the folder of a RULER study from made-up journals: 12 compressed runs against the full cache.

`python -m benchmarks.made_up_study FOLDER --prompts 650` writes FOLDER/ruler.jsonl and the results in FOLDER/out.
"""

import argparse
import contextlib
import io
import itertools
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import harness
from harness.content import Content
from harness.records import FIRST_SHOWN, Message, Predictions, Prompt, PromptSpan, TokenColumns, TurnRecord
from harness.store import layout
from harness.store.comparisons import (
    Floor,
    Lap,
    PredictedConversation,
    Timing,
    append_predictions,
    conversation_sha256,
    save_timing,
)
from harness.store.contexts import Contexts
from harness.store.manifest import write_manifest
from harness.store.prompt_copies import prompts_sha256, write_prompts
from harness.store.saved_run import SavedRun, list_runs
from harness.store.turn_lines import line_of

PROMPTS = 6500
TOKENS = 16_000
ANSWER_TOKENS = 30
MODEL = Path(__file__).parents[1] / "tests" / "formats" / "1" / "model"
CACHES = ("cache=full,snapkv,keydiff,expected_attention,tova", "cache.ratio=0.25,0.5,0.75")
SCHEDULE = "cache.schedule=before_question"

# RULER's tasks, with the number of each one's references.
_TASKS = {f"niah_{kind}_{number}": 1 for kind in ("single", "multikey") for number in (1, 2, 3)}
_TASKS |= {"niah_multivalue": 4, "niah_multiquery": 4, "vt": 5, "cwe": 10, "fwe": 3, "qa_1": 1, "qa_2": 1}
_VOCABULARY = 49_152
_QUESTION_TOKENS = 30
_TOKEN_BYTES = 131_072  # of Llama 3.1 8B's cache
_BINS = 120
_PREFIX = "The answer mentioned in the provided text is"


class _Language:
    """Words drawn by Zipf's law, each one token. Text and ids compress about as English and its tokens do."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        ranks = np.arange(_VOCABULARY)
        self._shares = np.cumsum((ranks + 3.0) ** -1.3)
        self._ids = np.argsort(np.argsort(np.log(ranks + 1) + random.normal(size=_VOCABULARY)))
        letters = list("eeeetttaaaooiinnsshhrrddllcumwfgypbvk")
        words = [" " + "".join(random.choice(letters, int(1.2 + 0.55 * np.log2(rank + 1)))) for rank in ranks]
        self._words = np.array([",", ".", *words[2:40], ".\n", *words[41:]], object)

    def say(self, tokens: int) -> tuple[str, list[int]]:
        ranks = np.searchsorted(self._shares, self._random.random(tokens) * self._shares[-1])
        return "".join(self._words[ranks]), self._ids[ranks].tolist()


class _SavedOnce(Contexts):
    """Spares the later runs the check that a prompt's files are whole."""

    def __init__(self, run: Path) -> None:
        super().__init__(run)
        self._references: dict[Content[Any], dict[str, Any]] = {}

    def save(self, content: Content[Any], context_end: int | None = None) -> dict[str, Any]:
        if content not in self._references:
            self._references[content] = super().save(content, context_end)
        return self._references[content]


def build(folder: Path, prompts: int = PROMPTS, tokens: int = TOKENS) -> tuple[Path, Path]:
    """Gives the prompt file and the results folder, which has no tables yet."""
    file, out = folder / "ruler.jsonl", folder / "out"
    folder.mkdir(parents=True, exist_ok=True)
    baseline, *others = runs = _real_runs(file, out)
    real = baseline.turns[0]
    random = np.random.default_rng(0)
    language = _Language(random)
    selected = []
    with contextlib.ExitStack() as files:
        given = files.enter_context(file.open("w"))
        journals = [files.enter_context((run.path / layout.JOURNAL).open("wb")) for run in runs]
        for number, (prompt, ids) in enumerate(itertools.islice(_prompts(language, random, tokens), prompts)):
            given.write(json.dumps(_record(prompt)) + "\n")
            selected.append(prompt)
            asked = _asked(real, number, prompt, ids)
            contexts = _SavedOnce(baseline.path)
            first = _answered(asked, 0.0, language, random)
            journals[0].write(line_of(first, contexts))
            for run, journal in zip(others, journals[1:], strict=True):
                journal.write(line_of(_answered(asked, run.spec.ratio or 0, language, random, first), contexts))
                append_predictions(run.path, conversation_sha256(baseline, [first]), _predicted(first, random))
    sha256 = prompts_sha256(selected)
    write_prompts(out, sha256, selected)
    for run in runs:
        write_manifest(run.path, run.manifest.model_copy(update={"planned_turns": prompts, "prompts_sha256": sha256}))
    baseline, *others = list_runs(out)
    for run in others:
        save_timing(run, baseline, _timing(run, tokens, random))
    return file, out


def _real_runs(file: Path, out: Path) -> list[SavedRun]:
    """A tiny model answers one short prompt, which gives real manifests."""
    record = {"context": "A needle lies here. " * 10, "question": "Where?", "answer": ["here"], "task": "qa_1"}
    file.write_text(json.dumps(record | {"max_new_tokens": 2}))
    words = [f"model.name={MODEL}", "model.device=cpu", "prompts=ruler", f"prompts.path={file}", f"out={out}"]
    with contextlib.redirect_stderr(io.StringIO()):
        harness.run([*words, *CACHES, SCHEDULE, "runner.batch_size=16", "runner.report=false", "runner.compare=false"])
    for name in layout.REPLACED_FILES:
        (out / name).unlink(missing_ok=True)
    shutil.rmtree(out / layout.PROMPTS)
    return list_runs(out)


def _prompts(language: _Language, random: np.random.Generator, tokens: int) -> Iterator[tuple[Prompt, list[int]]]:
    for number in itertools.count(1):
        for task, count in _TASKS.items():
            if task.startswith("niah"):
                references = tuple(map(str, random.integers(10**6, 10**7, count)))
            else:
                references = tuple(language.say(1 + 2 * task.startswith("qa"))[0].strip() + "s" for _ in range(count))
            context, context_ids = language.say(tokens - _QUESTION_TOKENS)
            question, question_ids = language.say(_QUESTION_TOKENS)
            place = random.integers(len(context))
            context = f"{context[:place]} The special values are {', '.join(references)}. {context[place:]}"
            message = Message(f"{context}\n{question}?", None, _PREFIX, len(context), is_split=True)
            meta = {"benchmark": "ruler", "task": task, "index": number, "length": tokens}
            prompt = Prompt(f"{task}-{number}", (message,), task, meta, references=(references,), max_new_tokens=128)
            yield prompt, context_ids + question_ids


def _record(prompt: Prompt) -> dict[str, Any]:
    (message,) = prompt.turns
    texts = {"context": message.text[: message.context_end], "question": message.text[message.context_end :]}
    meta = {name: value for name, value in prompt.meta.items() if name != "benchmark"}
    return texts | meta | {"answer_prefix": _PREFIX, "answer": prompt.references[0], "max_new_tokens": 128}


def _asked(real: TurnRecord, number: int, prompt: Prompt, ids: list[int]) -> TurnRecord:
    (message,) = prompt.turns
    assert real.span is not None
    return replace(
        real,
        conversation=number,
        prompt_id=prompt.id,
        category=prompt.category,
        prompt=message.text,
        context_end=message.context_end,
        added_ids=ids,
        meta=prompt.meta,
        references=prompt.references[0],
        answer_prefix=_PREFIX,
        span=PromptSpan(0, len(ids), len(ids) - _QUESTION_TOKENS, real.span.head_tokens, real.span.tail_ids),
        finish_reason="eos",
        parsed=None,
    )


def _answered(
    asked: TurnRecord, ratio: float, language: _Language, random: np.random.Generator, full: TurnRecord | None = None
) -> TurnRecord:
    """The more is removed, the more often the answer leaves the full cache's, and then mostly it is wrong."""
    count = int(random.integers(ANSWER_TOKENS - 10, ANSWER_TOKENS + 11))
    response, ids = language.say(count)
    if random.random() > (0.7 if full else 0.1):
        response = f" {', '.join(asked.references)}.{response}"
    if full and random.random() > ratio:
        response, ids, count = full.response, full.response_ids, len(full.response_ids)
    context = asked.context_tokens
    removed = round(ratio * (context - _QUESTION_TOKENS))
    positions = np.arange(context, context + count)
    steps = np.append(random.gamma(20, 0.1), random.gamma(50, 0.0005, count - 1))
    sizes = (positions - removed) * _TOKEN_BYTES
    losses = random.exponential(0.3, count).astype(np.float32)
    columns = {"position": positions, "token_id": np.array(ids), "nll": losses, "step_s": steps, "cache_bytes": sizes}
    peak = (context + count) * _TOKEN_BYTES
    measures = replace(
        asked.measures,
        prefill_tokens=context,
        ttft_s=steps[0],
        latency_s=steps.sum(),
        decode_tokens_per_s=1 / steps[1:].mean(),
        batch_size=random.uniform(12, 16),
        cache_tokens=context + count,
        cache_bytes=peak,
        allocated_cache_bytes=peak,
        evicted_tokens=removed,
        peak_memory_bytes=int(random.integers(6 * 10**10, 7 * 10**10)),
        step_share_s=steps.sum() / 16,
        compressed_cache_bytes=int(sizes[0]) if ratio else None,
        removed_share=removed / (context - _QUESTION_TOKENS),
        compression_s=random.gamma(20, 0.002) if ratio else None,
    )
    turn = replace(
        asked,
        response=response,
        response_ids=ids,
        measures=measures,
        tokens=TokenColumns.from_lists({name: values.tolist() for name, values in columns.items()}),
        held=_held(context + count, ratio, random) if ratio else (),
    )
    # The runs share these, which are then hashed once.
    vars(turn).update(prompt=(full or asked).prompt_text, added_ids=(full or asked).added)
    return turn


def _held(length: int, ratio: float, random: np.random.Generator) -> Sequence[tuple[int, int, float]]:
    edges = sorted({*range(FIRST_SHOWN + 1), *(length * step // _BINS for step in range(_BINS + 1))})
    shares = np.clip(random.normal(1 - ratio, 0.1, len(edges) - 1), 0, 1).round(3).tolist()
    return tuple(zip(edges, edges[1:], shares, strict=False))


def _predicted(full: TurnRecord, random: np.random.Generator) -> PredictedConversation:
    count = len(full.response_ids)
    kl, nll = random.exponential(0.1, (2, count)).astype(np.float32).tolist()
    forced = Predictions(kl, (random.random(count) < 0.9).tolist(), nll, list(full.tokens.nll))
    return PredictedConversation([forced], evicted=True, floor=Floor(1e-4, count) if full.conversation < 8 else None)


def _timing(run: SavedRun, tokens: int, random: np.random.Generator) -> Timing:
    seconds = random.gamma(200, 0.0001, (8, 2, 16)).tolist()
    laps = [Lap(rows=16, context_tokens=tokens, run_s=ours, baseline_s=theirs) for ours, theirs in seconds]
    return Timing(laps=laps, device="cpu", hardware=run.manifest.hardware)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.made_up_study", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=TOKENS)
    print(*build(**vars(parser.parse_args())), sep="\n")
