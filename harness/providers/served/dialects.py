"""What each kind of server takes, and under which names. docs/servers.md says how each was checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

CHAT = "/chat/completions"
COMPLETIONS = "/completions"
OLLAMA_CHAT = "/api/chat"  # beside /v1, where a long prompt would be cut and most options dropped
# Ollama reads these only inside `options`.
OLLAMA_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "num_predict", "draft_num_predict"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread"),
)


@dataclass(frozen=True)
class Dialect:
    # The request's field for each key of `sampling` that the server applies. It would drop any other.
    fields: Mapping[str, str]
    off: Mapping[str, float] = field(default_factory=dict)  # what it takes in place of our 0, which means off
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # for a value that is not neutral
    fixed: Mapping[str, Any] = field(default_factory=dict)  # goes into every request
    chat_path: str = CHAT
    limit_field: str = "max_tokens"
    has_penalty_window: bool = False  # it penalises only the last `repeat_last_n` tokens
    takes_cache_salt: bool = False  # which keeps the prompts of one run out of the next run's cache
    slots: int | None = None  # the requests that it works on at once by default, where it does not tell
    hides_context: bool = False  # only an answer that it cuts short of its limit shows where the context ends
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
_PROMPT_COUNTED = tuple(
    ((key,), f"counts the prompt's tokens for {key}, where the engine counts only the answer's")
    for key in _PENALTY_RANGES
)
_PENALTIES_IGNORED = tuple(
    ((key,), f"ignores {key} for some models in some versions. Check that it changes the answers")
    for key in ("repetition_penalty", *_PENALTY_RANGES)
)

DIALECTS = {
    "openai": Dialect(_COMMON | _BANS, ranges=_PENALTY_RANGES | {"temperature": (0.0, 2.0)}, most_stops=4),
    "vllm": Dialect(
        _OF_GPU_SERVERS,
        off={"top_k": -1},
        ranges=_PENALTY_RANGES | {"temperature": (0.01, 2.0)},  # it would raise a lower one to 0.01
        most_stops=4,
        takes_cache_salt=True,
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
            # The server's own flags may have turned these on.
            "mirostat": 0,
            "dynatemp_range": 0,
            "ignore_eos": False,
            # A prompt that an earlier run left in the cache would shorten this run's times, and round otherwise.
            "cache_prompt": False,
        },
        has_penalty_window=True,
        ban=False,
        takes_template_variables=True,
        ignores_model_name=True,
        differences=_PROMPT_COUNTED,
        info_paths=("/props",),
        version_field="build_info",
        owner="llamacpp",
    ),
    "ollama": Dialect(
        _COMMON | _same_names("top_k", "min_p") | {"repetition_penalty": "repeat_penalty"},
        fixed={"truncate": False, "shift": False},  # or it would drop the start of what passes its context
        chat_path=OLLAMA_CHAT,
        limit_field="num_predict",
        has_penalty_window=True,
        slots=1,
        hides_context=True,
        takes_text=False,
        differences=(
            *_PENALTIES_IGNORED,
            *_PROMPT_COUNTED,
            (("top_p",), "may apply top_p before the temperature, where the engine applies it after"),
            (("min_p",), "may apply min_p before the temperature, where the engine applies it after"),
        ),
        info_paths=("/api/version",),
        owner="library",
    ),
    "sglang": Dialect(
        _OF_GPU_SERVERS,
        off={"top_k": -1},
        ranges=_PENALTY_RANGES | {"repetition_penalty": (0.0, 2.0)},
        takes_cache_salt=True,
        takes_template_variables=True,
        takes_stop_tokens=True,
        continues_messages=True,
        ignores_model_name=True,
        differences=(
            (("temperature",), "is reported to ignore the seed, so these samples cannot be repeated"),
            (("top_k", "top_p"), "may measure top_p over all tokens, where the engine does so over those of top_k"),
            (("repetition_penalty",), "may leave the prompt out of repetition_penalty, where the engine counts it"),
        ),
        info_paths=("/server_info", "/get_server_info"),  # the second is deprecated, but old versions have no other
        owner="sglang",
    ),
}
