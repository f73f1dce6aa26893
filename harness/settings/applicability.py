"""Which keys exist, and which runs each applies to."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.cache import STRATEGIES, Scored, SnapKV, find_strategy
from harness.errors import InputError, suggest
from harness.schema import Section
from harness.settings.keys import FILE_KEYS
from harness.settings.sections import Settings

GROUPS = ("model", "template", "sampling", "cache", "prompts", "task", "runner")
VARIABLES = "template.kwargs."  # any name may follow
METRICS = "metrics."  # likewise
# Users' own words: never split at a comma by accident.
PROSE = frozenset({"prompts.message", "prompts.input", "prompts.format", "template.system", "sampling.stop"})
PATHS = frozenset({"model.name", "model.adapters", "template.path", "prompts.path"})
# Keys whose values stay text even where they look like numbers.
TEXT = (
    PROSE
    | PATHS
    | {f"{group}.sha256" for group in ("model", "template", "prompts")}
    | {f"prompts.{leaf}" for leaf in ("encoding", "sheet", "field", "id_field", "category_field", "reference_field")}
    | {"model.adapter_revisions"}
    | {"model.revision", "template.name", "template.date", "cache.name", "prompts.categories", "out"}
)
LISTS = frozenset(
    {"model.adapters", "model.adapter_revisions", "sampling.stop", "prompts.categories", "task.distances", "objective"}
)

_JINJA_KINDS = ("auto", "tokenizer", "jinja")


def _schema_keys() -> Iterable[str]:
    for name, field in Settings.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, Section):
            yield from (f"{name}.{key}" for key in section.model_fields)
        else:
            yield name
    for strategy in STRATEGIES.values():
        yield from (f"cache.{key}" for key in ("_target_", *strategy.model_fields))


KNOWN = frozenset(_schema_keys())


def is_users_text(key: str) -> bool:
    """Whether `${...}` in its value is left as it is."""
    return key in PROSE or key in ("prompts.categories", "cache.name") or f"{key}.".startswith(VARIABLES)


def outside_keys(trees: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """The keys that strategies from outside the harness add to these runs."""
    strategies = {find_strategy(tree["cache"].get("_target_")) for tree in trees}
    return frozenset(f"cache.{key}" for strategy in strategies for key in strategy.model_fields) - KNOWN


def require_known(key: str, others: Iterable[str] = ()) -> None:
    if key in KNOWN or key in others or key.startswith((VARIABLES, METRICS)):
        return
    leaf = key.rpartition(".")[2]
    same_leaf = [leaf] if leaf in KNOWN else [known for known in KNOWN if known.rpartition(".")[2] == leaf]
    longer = [known for known in KNOWN if "." in key and re.match(".*".join(map(re.escape, key.split("_"))), known)]
    near = next((own[0] for own in (longer, same_leaf) if len(own) == 1), None)
    hint = f"Did you mean {near}?" if near else suggest(key, [*KNOWN, *others])
    raise InputError(f"There is no key {key}. {hint}")


def require_possible(key: str, groups: Iterable[str]) -> None:
    """A cache's keys are checked later, once its strategy is known."""
    if key.rpartition(".")[0] != "cache":
        require_known(key, groups)


def refusal(key: str, values: Sequence[Any], trees: Sequence[Mapping[str, Any]]) -> str | None:
    """Why a key that the user set cannot stand; None if it applies to one of the runs."""
    if (key, tuple(values)) == ("template", ("raw",)):
        return None  # true of task=score too, which has no template
    if (key, tuple(values)) == ("cache.positions", ("original",)) and any(map(_chooses_tokens, trees)):
        return None
    if not all(why_not(key, tree) for tree in trees):
        return None
    require_known(key, [*GROUPS, *outside_keys(trees)])
    return f"{key} applies to no run here: {why_not(key, trees[0])}."


def _chooses_tokens(tree: Mapping[str, Any]) -> bool:
    """Such a strategy always keeps the original positions."""
    return issubclass(find_strategy(tree["cache"].get("_target_")), Scored | SnapKV)


def why_not(key: str, tree: Mapping[str, Any]) -> str | None:
    """Why `key` (or a whole group) does not apply to the run that `tree` describes; None if it does."""
    group, _, rest = key.partition(".")
    leaf = rest.partition(".")[0]
    if reason := _why_not_in_task(key, tree["task"].get("kind")):
        return reason

    if group == "cache" and leaf not in ("", "_target_", *find_strategy(tree["cache"].get("_target_")).model_fields):
        owners = [kind.__name__.lower() for kind in STRATEGIES.values() if leaf in kind.model_fields]
        return f"it belongs to cache={' or '.join(owners)}"

    if group == "template":
        kind = tree["template"].get("kind")
        if leaf == "name" and kind != "fastchat":
            return "it belongs to template=fastchat"
        if leaf in ("path", "sha256") and kind != "jinja":
            return "it belongs to template=jinja"
        if leaf in ("kwargs", "date") and kind not in _JINJA_KINDS:
            return "it belongs to template=tokenizer or jinja"

    prompts = tree["prompts"]
    if key in ("prompts.name", "prompts.url") and (prompts.get("path") or prompts.get("message")):
        return "prompts.path or prompts.message replaces the named set"
    if group == "prompts" and leaf in ("sha256", *FILE_KEYS, "sample") and prompts.get("message"):
        return "prompts.message reads no file"
    if key == "prompts.sample_seed" and (prompts.get("sample") is None or prompts.get("message")):
        return "it goes with prompts.sample"
    if key == "prompts.input" and prompts.get("message") is None:
        return "it goes with prompts.message"
    return None


def _why_not_in_task(key: str, task: object) -> str | None:
    group = key.partition(".")[0]
    generating = (
        "prompts.conversation",
        "prompts.input",
        "prompts.reference_field",
        "prompts.recorded",
        "runner.stream",
    )
    if task == "score" and (group in ("template", "sampling") or key in generating):
        return "task=score reads each text as it is and generates nothing"
    if task == "recall" and group in ("template", "sampling", "prompts"):
        return "task=recall writes its own text, and completes it greedily"
    if task != "score" and key in ("task.max_tokens", "task.score_from"):
        return "it belongs to task=score" + "; sampling.max_new_tokens limits an answer" * (key == "task.max_tokens")
    return "it belongs to task=recall" if task != "recall" and key in ("task.distances", "task.trials") else None


def applicable(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `tree` without the groups and keys that do not apply to it."""
    kept = {group: copy.deepcopy(value) for group, value in tree.items() if why_not(group, tree) is None}
    for group, section in kept.items():
        if isinstance(section, dict):
            kept[group] = {leaf: value for leaf, value in section.items() if why_not(f"{group}.{leaf}", tree) is None}
    return kept
