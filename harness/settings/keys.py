"""Which settings apply when, and what each can change. Run ids, pairing and labels go by these."""

from collections.abc import Mapping
from typing import Any

# Greedy decoding reads none of these.
SAMPLING_ONLY = ("sampling.top_k", "sampling.top_p", "sampling.min_p", "seed")
BEAMS_ONLY = ("sampling.length_penalty", "sampling.early_stopping")
# Of `prompts`: the keys that say how a file's fields become prompts, and all that say how it is read.
FIELD_KEYS = ("field", "format", "id_field", "category_field", "reference_field", "recorded", "skip_invalid")
FILE_KEYS = (*FIELD_KEYS, "file_type", "encoding", "sheet")
SELECTION_KEYS = ("categories", "sample", "sample_seed", "limit")
# Keys that a saved run may lack, each with the value that it then has. At that value a key is no part of a run's id.
NEUTRAL: Mapping[str, Any] = {
    "model.adapters": [],
    "model.adapter_revisions": [],
    "model.load_8bit": False,
    "model.attention": "auto",
    "model.kernels": "auto",
    "model.cuda_graphs": False,
    "model.num_gpus": 1,
    "model.max_gpu_memory": None,
    "model.cpu_offloading": False,
    "model.max_cpu_memory": None,
    "model.trust_remote_code": False,
    "sampling.num_beams": 1,
    "cache.bits": None,
    **{f"prompts.{leaf}": None for leaf in (*FILE_KEYS, "sample")},
    "prompts.file_type": "auto",
    "prompts.recorded": "references",
    "prompts.skip_invalid": False,
    "prompts.sample_seed": 0,
    "task.score_from": 1,
    "runner.verbose": False,
    "runner.compare": True,
    "runner.report": True,
}
# These change a run's speed or label, and its tokens by rounding at most. The name is incidental to a folder alone.
INCIDENTAL = (
    *("runner.batch_size", "runner.chunk_size", "model.device", "cache.name", "model.name", "model.adapters"),
    *("model.attention", "model.num_gpus", "model.max_gpu_memory", "model.cpu_offloading", "model.max_cpu_memory"),
    "model.kernels",
    "model.trust_remote_code",  # changes nothing for most models, and anything for the rest
    "model.cuda_graphs",
)
# These change nothing, or only say where the prompts and template come from, whose content is hashed instead.
IRRELEVANT = (
    *("runner.stream", "runner.verbose", "runner.compare", "runner.report"),
    "template.path",
    "template.sha256",
    *(f"prompts.{leaf}" for leaf in ("name", "url", "sha256", "path", "message", "input", *FILE_KEYS, *SELECTION_KEYS)),
)
# What changes with a key, and so is no other difference.
FOLLOWS = {
    "model.name": ("model.revision", "model.sha256"),
    "model.adapters": ("model.adapter_revisions",),
    "seed": ("cache.seed",),
}
FOLLOWERS = tuple(key for keys in FOLLOWS.values() for key in keys)
