"""Short ways to drive the engine and to read what a run journalled."""

import copy
import gzip
import itertools
import json

import numpy as np
import torch

from harness.engine.backends.base import Feed
from harness.engine.backends.probe import choose_backend
from harness.engine.cpu_kernels.decoder import use_native_linears
from harness.engine.models.checkpoint import PositionScheme
from harness.engine.native import FAMILIES, allows_native
from harness.settings import ModelSettings
from harness.store.saved_run import list_runs
from tests.models import random_ids

HAS_KERNELS = allows_native(ModelSettings(name="any", device="cpu", dtype="float32"))


def backend_for(model, native=True):
    """On a copy, so that `model` stays stock. It takes the path that a run would, unless not `native`."""
    model, context = copy.deepcopy(model), PositionScheme.of(model.config).context
    native = native and HAS_KERNELS and (model.device.type, model.dtype) == ("cpu", torch.float32)
    if native and model.config.model_type in FAMILIES:
        use_native_linears(model)
    return choose_backend(model, random_ids(12), context, native=native)


@torch.inference_mode()
def feed(backend, cache, ids, chunk_size):
    """The logits after each token that the cache has yet to see."""
    logits = []
    while cache.length < len(ids):
        stop = min(cache.length + chunk_size, len(ids))
        logits += backend.forward([Feed(cache, ids, stop, stop - cache.length)])
    return torch.cat(logits)


def logits_under(backend, strategy, ids, chunk_size):
    return feed(backend, backend.new_cache(strategy.retention()), ids, chunk_size)


@torch.inference_mode()
def logits_side_by_side(backend, strategies, ids, chunk_size):
    """As `logits_under` for each strategy, in one batch. A tiny model's pass costs the same for any number of rows."""
    caches, passes = [backend.new_cache(strategy.retention()) for strategy in strategies], []
    for start in range(0, len(ids), chunk_size):
        stop = min(start + chunk_size, len(ids))
        passes.append(backend.forward([Feed(cache, ids, stop, stop - start) for cache in caches]))
    return [torch.cat(pieces) for pieces in zip(*passes, strict=True)]


@torch.inference_mode()
def stock_logits(model, ids, **arguments):
    return model(torch.tensor([ids], device=model.device), use_cache=False, **arguments).logits[0]


def stock_greedy(model, ids, new_tokens, **arguments):
    inputs = torch.tensor([ids], device=model.device)
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=new_tokens, **arguments
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()


def chat_ids(tokenizer, *texts, system=None):
    """The tokenizer's own context for a conversation that begins and ends with the user."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages += [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def answer_of(chat_model, query, **options):
    session = chat_model.session()
    session.chat(query, **options)
    return session.last


def journal(results, run=0):
    """A run's turns, each with the `context` ids that the model saw."""
    lines = (list_runs(results.path)[run].path / "journal.jsonl").read_text().splitlines()
    streams, turns = {}, sorted(map(json.loads, lines), key=lambda turn: turn["conversation"])
    for turn in turns:
        turn["added_ids"] = stored_ids(results.path, turn["added_ids"])
        if isinstance(turn["held"], dict):
            edges = [0, *itertools.accumulate(turn["held"]["widths"])]
            turn["held"] = list(zip(edges, edges[1:], np.divide(turn["held"]["thousandths"], 1000), strict=False))
        turn["context"] = streams.get(turn["conversation"], [])[: turn["kept_tokens"]] + turn["added_ids"]
        streams[turn["conversation"]] = turn["context"] + turn["response_ids"]
    return turns


def stored_ids(out, stored):
    """Follows a journal's reference as docs/results.md says to."""
    if isinstance(stored, list):
        return stored
    packed = (out / "contexts" / f"{stored.get('context', stored['sha256'])}.int32.gz").read_bytes()
    return np.frombuffer(gzip.decompress(packed), "<i4").tolist() + stored.get("question", [])


def manifest(results, run=0):
    return json.loads((list_runs(results.path)[run].path / "manifest.json").read_text())


def write_prompts(path, *prompts):
    """Each prompt is a list of turns, or a whole record."""
    records = [prompt if isinstance(prompt, dict) else {"turns": prompt} for prompt in prompts]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokens_by_turn(results):
    """Each turn's response ids, under its run and place. No turn may be there twice."""
    rows = results.turns.itertuples()
    found = {(row.run_id, row.prompt_id, row.turn, row.sample_index): row.response_ids for row in rows}
    assert len(found) == len(results.turns)
    return found


def run_folder(results, run=0):
    return results.path / "runs" / results.summary["run_id"].iloc[run]


def edit_journal(folder, change):
    """`change` alters the list of turns in place."""
    turns = [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]
    change(turns)
    (folder / "journal.jsonl").write_text("".join(json.dumps(turn) + "\n" for turn in turns))


def pretend_gpus(monkeypatch, count, usable=True):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
