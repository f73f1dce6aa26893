"""What each kind of server takes, and under which names. docs/servers.md says how each was checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dialect:
    # The request's field for each key of `sampling` that the server applies. It would drop any other.
    fields: Mapping[str, str]
    off: Mapping[str, float] = field(default_factory=dict)  # what it takes in place of our 0, which means off
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # for a value that is not neutral
    fixed: Mapping[str, Any] = field(default_factory=dict)  # goes into every request
    ban: int | bool = -100  # the logit_bias that rules a token out
    most_stops: float = math.inf
    takes_text: bool = True  # it completes rendered text as it is
    takes_template_variables: bool = False
    takes_stop_tokens: bool = False
    continues_messages: bool = False  # it can go on from the start of an answer
    ignores_model_name: bool = False  # it answers with the model that it has loaded
    # How it differs from the engine, with the keys of `sampling` that must all be in use for that to matter.
    differences: tuple[tuple[tuple[str, ...], str], ...] = ()
    info_paths: tuple[str, ...] = ()  # the pages beside /v1 that describe it, in the order in which they are tried
    version_field: str = "version"  # of such a page
    owner: str | None = None  # the `owned_by` in its list of models


def _same_names(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


_COMMON = _same_names("temperature", "top_p", "presence_penalty", "frequency_penalty")
_BANS = {"suppress_tokens": "logit_bias"}
_OF_GPU_SERVERS = (
    _COMMON | _BANS | _same_names("top_k", "min_p", "repetition_penalty") | {"min_new_tokens": "min_tokens"}
)
_PENALTY_RANGES = {"presence_penalty": (-2.0, 2.0), "frequency_penalty": (-2.0, 2.0)}
_COUNTS_PROMPT = "counts the prompt's tokens for {}, where the engine counts only the answer's"

DIALECTS = {
    "openai": Dialect(_COMMON | _BANS, ranges=_PENALTY_RANGES | {"temperature": (0.0, 2.0)}, most_stops=4),
    "vllm": Dialect(
        _OF_GPU_SERVERS,
        off={"top_k": -1},
        ranges=_PENALTY_RANGES | {"temperature": (0.01, math.inf)},  # it would raise a lower one to 0.01
        takes_template_variables=True,
        takes_stop_tokens=True,
        continues_messages=True,
        differences=((("min_p", "top_p"), "applies min_p before top_p, where the engine applies it after"),),
        info_paths=("/version",),
        owner="vllm",
    ),
    "llama.cpp": Dialect(
        _COMMON
        | _BANS
        | _same_names("top_k", "min_p", "typical_p", "top_n_sigma")
        | {"repetition_penalty": "repeat_penalty"},
        off={"top_n_sigma": -1},
        fixed={
            # The engine's order. A sampler that is not listed is off.
            "samplers": ["penalties", "temperature", "top_n_sigma", "top_k", "top_p", "min_p", "typ_p"],
            "repeat_last_n": -1,  # the whole context
            # The server's own flags may have turned these on.
            "mirostat": 0,
            "dynatemp_range": 0,
            "ignore_eos": False,
            # A prompt that an earlier run left in the cache would shorten this run's times, and round otherwise.
            "cache_prompt": False,
        },
        ban=False,
        takes_template_variables=True,
        ignores_model_name=True,
        differences=(
            (("presence_penalty",), _COUNTS_PROMPT.format("presence_penalty")),
            (("frequency_penalty",), _COUNTS_PROMPT.format("frequency_penalty")),
        ),
        info_paths=("/props",),
        version_field="build_info",
        owner="llamacpp",
    ),
    "ollama": Dialect(
        _COMMON,
        takes_text=False,
        differences=(
            ((), "applies the model's own repeat_penalty, and cuts a prompt that passes its num_ctx without a word"),
            (("temperature",), "also applies the model's own top_k (else 40) and min_p, and in an order of its own"),
        ),
        info_paths=("/api/version",),
        owner="library",
    ),
    "sglang": Dialect(
        _OF_GPU_SERVERS,
        off={"top_k": -1},
        ranges=_PENALTY_RANGES | {"repetition_penalty": (0.0, 2.0)},
        takes_template_variables=True,
        takes_stop_tokens=True,
        continues_messages=True,
        ignores_model_name=True,
        differences=(
            (("temperature",), "may ignore the seed, so sampled answers may not repeat, and seeds may not differ"),
            (("top_k", "top_p"), "may measure top_p over all tokens, where the engine does so over those of top_k"),
            (("repetition_penalty",), "may leave the prompt out of repetition_penalty, where the engine counts it"),
        ),
        info_paths=("/server_info", "/get_server_info"),  # the second is deprecated, but old versions have no other
        owner="sglang",
    ),
}
