"""Short names for runs, from the settings that tell them apart, and what a sweep varied."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from harness.analysis.run_state import keys_without, measured_ratios
from harness.records import TurnKey
from harness.settings.keys import BEAMS_ONLY, FOLLOWERS_OF, OUTPUT_KEYS, SAMPLING_ONLY, is_seed
from harness.settings.spec import RunSpec
from harness.store.manifest import Manifest
from harness.store.migration import LATER_DEFAULTS
from harness.store.saved_run import SavedRun
from harness.wording import ordinal, with_brackets

# The `cache` and `template` columns already say the first three.
_UNLISTED_KEYS = ("cache._target_", "cache.name", "template.kind", *OUTPUT_KEYS)
_SIZE_KEYS = ("cache.budget", "cache.ratio", "cache.threshold", "cache.interval")
_MAIN_CACHE_KEYS = ("budget", "ratio", "threshold", "sinks", "bits")
# A greedy run lacks these keys, and so does not differ from a run that has them turned off.
_OFF = {key: LATER_DEFAULTS[key] for key in SAMPLING_ONLY if key in LATER_DEFAULTS}
_OFF |= {"cache.allocation": "uniform", "cache.pool": "max"}  # and so for the caches that lack these

_Pooled = tuple[SavedRun, Collection[str]]  # a run, and the keys that its name leaves out

_LONGEST_VALUE = 40  # characters; a system prompt may run to pages


def value_of(settings: Mapping[str, Any], key: str) -> Any:
    return settings.get(key, _OFF.get(key))


def varying_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for values in settings for key in values if key not in _UNLISTED_KEYS)
    return [key for key in keys if any(value_of(values, key) != value_of(settings[0], key) for values in settings[1:])]


def run_labels(runs: Sequence[Manifest]) -> list[str]:
    """A label has the run's cache, and the settings that set it apart from the other runs with that cache."""
    labels: dict[str, str] = {}
    caches = {run.method for run in runs}
    # The keys of task=speed are no part of a sweep of answers beside it, nor theirs of it.
    groups = defaultdict(list)
    for run in runs:
        groups[run.method, run.spec.task.measures_speed].append(run)
    has_other_tasks = not all(is_timed for _, is_timed in groups)
    between_caches = _keys_between_caches(runs)
    for (cache, is_timed), peers in groups.items():
        keys = list(dict.fromkeys([*telling_keys([run.spec for run in peers]), *between_caches]))
        templates_vary = len({run.template for run in peers}) > 1
        for run in peers:
            words = _words(run, keys, peers)
            if templates_vary:
                words.insert(0, f"template={run.template}")
            if len(caches) > 1 or not words:
                words.insert(0, cache)
            if is_timed and has_other_tasks:
                words.append(f"task={run.spec.task.kind}")
            labels[run.run_id] = " ".join(words)
    uses = Counter(labels.values())
    for run_id, label in labels.items():
        if uses[label] > 1:
            labels[run_id] = with_brackets(label, run_id)
    return [labels[run.run_id] for run in runs]


def _keys_between_caches(runs: Sequence[Manifest]) -> list[str]:
    """What one command changed along with the cache, as `zip=[cache,cache.budget]` does, and no name implies."""
    found = []
    for command in dict.fromkeys(run.command_words for run in runs if run.command_words):
        specs = [run.spec for run in runs if run.command_words == command]
        keys = (key for key in telling_keys(specs) if key in _SIZE_KEYS or not key.startswith("cache."))
        found += [key for key in keys if len({str(spec.by_key.get(key)) for spec in specs} - {"None"}) > 1]
    return found


def result_labels(runs: Sequence[SavedRun]) -> dict[str, str]:
    """Names each run, by run_id, and adds the share that it removed where that is not its ratio."""
    labels = _with_measured_ratios(run_labels([run.manifest for run in runs]), runs, runs)
    return {run.run_id: label for run, label in zip(runs, labels, strict=True)}


def pooled_labels(runs: Iterable[_Pooled], beside: Iterable[_Pooled] = ()) -> list[str]:
    """Names each run without the keys that are paired with it here. Runs that differ only in those share a name.

    The names also tell them from the runs `beside` them, so that a stopped sweep's are those of the whole sweep.
    """
    members = list(runs)
    pools = []
    firsts: dict[str, SavedRun] = {}
    for run, ignored in (*members, *beside):
        settings = keys_without(run, ignored)
        pool = json.dumps([settings, run.manifest.template_sha256], sort_keys=True)
        pools.append(pool)
        if pool not in firsts:
            if "template.path" in run.spec.by_key:  # so that the label can name it
                settings["template.path"] = run.spec.template.path
            firsts[pool] = SavedRun(run.path, run.manifest.model_copy(update={"spec": RunSpec.from_keys(settings)}))
    named = list(firsts.values())
    names = _with_measured_ratios(run_labels([run.manifest for run in named]), named, [run for run, _ in members])
    labels = dict(zip(firsts, names, strict=True))
    return [labels[pool] for pool in pools[: len(members)]]


def setting_labels(runs: Iterable[SavedRun], beside: Iterable[SavedRun] = ()) -> dict[str, str]:
    """Names each run's setting, by run_id. Runs that differ only in their seed are one setting."""
    by_id = {run.run_id: run for run in runs}
    named, others = ([(run, run.spec.seed_keys) for run in part] for part in (by_id.values(), beside))
    return dict(zip(by_id, pooled_labels(named, others), strict=True))


def with_cache_settings(label: str, run: Manifest) -> str:
    """Adds the main settings of the run's cache that its label leaves out, as in `sink (budget=128, sinks=4)`."""
    values = {key: run.spec.by_key.get(f"cache.{key}") for key in _MAIN_CACHE_KEYS}
    words = [f"{key}={value}" for key, value in values.items() if value is not None and f"{key}=" not in label]
    name, bracket, remarks = label.rpartition(" (")
    if words and bracket and label.endswith(")"):
        return with_brackets(name, ", ".join([*words, remarks[:-1]]))
    return with_brackets(label, ", ".join(words))


def as_typed(value: object) -> str:
    """Spells a setting's value as it would be typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def baseline_flags(baseline: Mapping[str, Any] | None) -> list[str]:
    return [word for key, value in (baseline or {}).items() for word in ("--baseline", f"{key}={as_typed(value)}")]


def telling_keys(specs: Sequence[RunSpec]) -> list[str]:
    """The varying keys, without those that only follow from another."""
    settings = [spec.by_key for spec in specs]
    keys = varying_keys(settings)
    implied = {"template.name", *(key for key in keys if key.endswith(".sha256"))}
    implied.update(follower for key in keys if key != "seed" for follower in FOLLOWERS_OF.get(key, ()))
    if "prompts.shots" in keys and len({spec.prompts.shots_path for spec in specs} - {None}) == 1:
        implied.add("prompts.shots_path")
    # The task, and whether the model is on a server, decide which keys a run has.
    if "task.kind" in keys or len({"model.server" in values for values in settings}) > 1:
        for key in keys:
            if key != "model.server" and len({str(values[key]) for values in settings if key in values}) == 1:
                implied.add(key)
    # A key that only some runs read says no more than their temperature or number of beams.
    for key in (*SAMPLING_ONLY, *BEAMS_ONLY):
        if len({str(values[key]) for values in settings if values.get(key) is not None}) == 1:
            implied.add(key)
    for key in keys:
        if key.startswith("cache.") and key.endswith("._target_"):
            implied.update(_fixed_by_class(key, keys, settings))
    return [key for key in keys if key not in implied]


def _fixed_by_class(target: str, keys: Sequence[str], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys of a wrapped strategy or a press that have one value for each of its classes."""
    arguments = [key for key in keys if key != target and key.startswith(target.removesuffix("_target_"))]
    classes = [values.get(target) for values in settings]
    pairs = {key: set(zip(classes, (str(values.get(key)) for values in settings), strict=True)) for key in arguments}
    return [key for key in arguments if len(pairs[key]) == len(set(classes))]


def short_key(key: str) -> str:
    if is_seed(key):
        return "seed"
    if key.startswith("cache.") and key.count(".") > 1:  # `inner` is its class, and `inner.window` one of its keys
        return key.removeprefix("cache.").removesuffix("._target_")
    name = "model" if key == "model.name" else key.rpartition(".")[2]
    return "processor" if name == "_target_" else name


def short_value(key: str, value: object, others: Iterable[object]) -> str:
    """Spells a value on one line, and as briefly as tells it from the key's other values."""
    text = str(value)
    if key.endswith((".name", "path", ".dataset")):
        text = _path_ending(text, {str(other or "") for other in others})
    elif key.endswith("._target_"):
        text = text.rpartition(".")[2]
    return text.replace("\n", "\\n")


def swept_values(runs: Sequence[Manifest]) -> dict[str, list[str]]:
    """The values of each key that has several, as typed. A key that only follows from another is left out."""
    keys = ["cache", "template", *varying_keys([run.spec.by_key for run in runs])]
    choices = {key: _values(runs, key) for key in keys if not key.endswith("sha256") and key != "template.name"}
    swept = {key: values for key, values in choices.items() if len(values) > 1}
    followers = {follower for key in swept for follower in FOLLOWERS_OF.get(key, ())}
    if "seed" in swept:
        followers.update(key for key in swept if key != "seed" and is_seed(key))
    return {key: [_one_line(key, text) for text in texts] for key, texts in swept.items() if key not in followers}


def held_fixed(part: Sequence[Manifest], whole: Sequence[Manifest]) -> list[str]:
    """`KEY=VALUE` for each swept key that has one value in all the runs of a part of the sweep."""
    fixed = []
    for key in swept_values(whole):
        first, *others = (_values([run], key) for run in part)
        if first and all(values == first for values in others):
            fixed.append(f"{key}={_one_line(key, first[0])}")
    return fixed


def _with_measured_ratios(labels: Sequence[str], runs: Sequence[SavedRun], pooled: Sequence[SavedRun]) -> list[str]:
    remarks = {run_id: f"removed {share:.0%}" for run_id, share in measured_ratios(pooled).items()}
    return [with_brackets(label, remarks.get(run.run_id, "")) for label, run in zip(labels, runs, strict=True)]


def _words(run: Manifest, keys: Sequence[str], peers: Sequence[Manifest]) -> list[str]:
    words = []
    for key in keys:
        value = run.spec.by_key.get(key)
        if value is None:
            continue
        if key == "model.adapters":
            others = {path for peer in peers for path in peer.spec.by_key.get(key, ())}
            value = "+".join(_path_ending(path, others) for path in value) or "none"
        words.append(f"{short_key(key)}={short_value(key, value, [peer.spec.by_key.get(key) for peer in peers])}")
    return list(dict.fromkeys(words))  # cache.seed follows seed, unless it is swept too


def _path_ending(path: str, others: Collection[str]) -> str:
    """Keeps as few of a path's last parts as tell it from the others. Many folders are called `checkpoint-500`."""
    parts = path.rstrip("/").split("/")
    rivals = [other.rstrip("/").split("/") for other in others if other != path]
    for count in range(1, len(parts)):
        if all(rival[-count:] != parts[-count:] for rival in rivals):
            return "/".join(parts[-count:])
    return "/".join(parts)


def _values(runs: Sequence[Manifest], key: str) -> list[str]:
    if key in ("cache", "template"):
        return list(dict.fromkeys(getattr(run, key) for run in runs))
    return list(dict.fromkeys(as_typed(run.spec.by_key[key]) for run in runs if key in run.spec.by_key))


def _one_line(key: str, text: str) -> str:
    line = " ".join(text.split())
    if len(line) <= _LONGEST_VALUE:
        return line
    # Paths differ at their ends.
    return f"…{line[-_LONGEST_VALUE:]}" if key.endswith((".name", "path")) else f"{line[:_LONGEST_VALUE]}…"


def turn_names(runs: Iterable[SavedRun]) -> dict[TurnKey, str]:
    """Names each turn by its place in its conversation, and by what `show` and `kept` need to find it."""
    places: dict[TurnKey, set[int]] = defaultdict(set)
    has_neighbours: set[TurnKey] = set()
    for run in runs:
        conversations = defaultdict(list)
        for turn in run.turns:
            conversations[turn.conversation].append(turn.key)
            places[turn.key].add(len(conversations[turn.conversation]))
        has_neighbours.update(key for keys in conversations.values() if len(keys) > 1 for key in keys)
    with_several_turns = {key.prompt_id for key in places if key.turn}

    names = {}
    for key, found in places.items():
        parts = [f"prompt {key.prompt_id}"]
        if key.prompt_id in with_several_turns:
            parts.append(f"--turn {key.turn}")
        if key.sample_index:
            parts.append(f"sample {key.sample_index}")
        names[key] = ", ".join(parts)
        if key in has_neighbours and len(found) == 1:  # a sweep over prompts.conversation gives it several places
            names[key] = f"{ordinal(found.pop())} turn ({names[key]})"
    return names
