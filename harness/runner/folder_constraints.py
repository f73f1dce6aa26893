"""What a folder's saved runs have fixed for the runs that resume or join them: resolved values and files' content."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.cache import Strategy
from harness.errors import InputError
from harness.files.user_code import plain_target
from harness.files.user_sources import Code
from harness.runner.plan import PlannedRun, keys_outside_id, token_identity
from harness.runner.plugin_code import require_saved_strategy
from harness.schema import dotted, group_of, replaced
from harness.settings import Settings
from harness.settings.keys import DEFAULTS
from harness.settings.spec import RunSpec
from harness.store.saved_run import SavedRun
from harness.wording import listed, with_brackets

# The keys that are resolved together, each with the keys whose asked values decided them.
_RESOLVED = {
    ("model.revision",): ("model.name", "model.revision"),
    ("model.dtype",): ("model.name", "model.revision", "model.dtype", "model.device"),
    ("model.adapter_revisions",): ("model.adapters", "model.adapter_revisions"),
    ("template.kind", "template.name"): ("model.name", "model.revision", "template.kind"),
    ("template.date",): ("template.date",),
}
_DATE = ("template.date",)
# The hash of a file or folder, with the keys that may say where it is.
_CONTENT = {
    "prompts.sha256": ("prompts.path", "prompts.dataset", "prompts.url", "prompts.name"),
    "template.sha256": ("template.path",),
    "model.sha256": ("model.name",),
}
_PARTS = ("prompts.subset", "prompts.split", "prompts.revision")  # of a data set
# Files that go into the prompts, and whose hash no key holds.
_UNHASHED = ("prompts.shots_path", "prompts.protocol_dir")


class FolderConstraints:
    def __init__(self, saved: Sequence[SavedRun]) -> None:
        self.saved = saved
        self._resolved: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._content: dict[tuple[str, str], tuple[str, SavedRun]] = {}
        self._by_identity: dict[str, list[SavedRun]] = defaultdict(list)
        self._code: dict[str, tuple[str, SavedRun]] = {}  # by target
        self._classes: dict[str, SavedRun] = {}  # by target, the runs that recorded the hash of a class alone
        for run in saved:
            if run.path.name != run.run_id:
                raise InputError(f"{run.path} has been renamed. To go on there, name it {run.run_id} again.")
            # A run that failed before its first turn must not stand against mending the file that it failed on.
            fixes_files = run.manifest.status != "failed" or run.turn_count > 0
            self._add_resolved(run, fixes_files)
            if fixes_files:
                self._add_hashes(run)
            manifest = run.manifest
            identity = token_identity(
                run.spec.by_key, manifest.prompts_sha256, run.template_source(), {}, manifest.keys_outside_id
            )
            self._by_identity[identity].append(run)

    def _add_resolved(self, run: SavedRun, fixes_files: bool) -> None:
        settings = run.spec.by_key
        names = {key: settings.get(key) for key in ("model.name", "model.adapters")}
        asked = settings | run.manifest.resolved_from | names
        for keys, deciding in _RESOLVED.items():
            resolved = keys[0] in run.manifest.resolved_from and settings.get(keys[0]) is not None
            if resolved and (fixes_files or keys != ("model.adapter_revisions",)):
                question = (keys, *(_frozen(asked.get(key)) for key in deciding))
                self._resolved.setdefault(question, {key: _frozen(settings.get(key)) for key in keys})

    def _add_hashes(self, run: SavedRun) -> None:
        settings = run.spec.by_key
        if run.manifest.strategy_sha256 and not run.manifest.code:
            self._classes.setdefault(run.spec.plugins["cache"], run)
        for place, (_, content) in _contents(settings, run.manifest.prompts_sha256).items():
            self._content.setdefault(place, (content, run))
        for key, sha256 in run.manifest.code_hashes.items():
            self._code.setdefault(run.spec.plugins.get(key, key), (sha256, run))

    def with_date(self, settings: Settings) -> Settings:
        """Fills in the date that the folder's first runs printed."""
        return self._filled(settings, [_DATE], {})

    def with_model_choices(self, settings: Settings, full_name: Callable[[str], str]) -> Settings:
        """Fills in the commits, dtype and template that the folder's first runs resolved for a local model."""
        model = settings.model
        names = {"model.name": full_name(model.name), "model.adapters": list(map(full_name, model.adapters))}
        return self._filled(settings, [keys for keys in _RESOLVED if keys != _DATE], names)

    def _filled(self, settings: Settings, wanted: Iterable[tuple[str, ...]], names: Mapping[str, Any]) -> Settings:
        if not self._resolved:
            return settings
        asked = {**dotted(settings.as_tree()), **names}
        for keys in wanted:
            values = self._resolved.get((keys, *(_frozen(asked[key]) for key in _RESOLVED[keys])), {})
            group = keys[0].partition(".")[0]
            if group != "template" or settings.task.answers_prompts:
                settings = replaced(settings, **{group: replaced(getattr(settings, group), **group_of(values, group))})
        return settings

    def alike(self, run: PlannedRun) -> list[SavedRun]:
        """The saved runs that must give this run's tokens. Those that recorded no code come last."""
        inherited = keys_outside_id(run.spec.cache)
        identity = token_identity(run.spec.by_key, run.prompts_sha256, run.driver.template.source, {}, inherited)
        hashes = {key: code.sha256 for key, code in run.code.items()}
        found = [saved for saved in self._by_identity.get(identity, ()) if saved.manifest.code_hashes in (hashes, {})]
        return sorted(found, key=lambda saved: not saved.manifest.code)

    def require_same_class(self, strategy: Strategy) -> None:
        run = self._classes.get(plain_target(strategy.target()))
        if run is not None:
            require_saved_strategy(run, strategy)

    def require_same_code(self, spec: RunSpec, code: Mapping[str, Code]) -> None:
        for key, present in code.items():
            target = spec.plugins[key]
            saved, run = self._code.get(target, (present.sha256, None))
            if run is not None and saved != present.sha256:
                out = run.path.parent.parent
                advice = "Name a new out, or give the class another name."
                if present.files:
                    advice += f" To finish those runs with the code that they saved: resume {out} --trust-code"
                raise InputError(f"The code of {target} has changed since its runs in {out} began.\n{advice}")

    def require_same_content(self, by_key: Mapping[str, Any], prompts_sha256: str) -> None:
        """Refuses a file that has changed, or the tables would hold runs that look alike and are not."""
        for place, (source, content) in _contents(by_key, prompts_sha256).items():
            saved, run = self._content.get(place, (content, None))
            if run is not None and saved != content:
                out = run.path.parent.parent
                raise InputError(
                    f"{source} has changed since the runs in {out} began, so they cannot share a folder with it.\n"
                    f"Name a new out, or finish those runs as they were saved: resume {out}"
                )


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _contents(by_key: Mapping[str, Any], prompts_sha256: str) -> dict[tuple[str, str], tuple[str, str]]:
    """Each source as the settings spell it, with its hash."""
    found = {}
    for name, places in _CONTENT.items():
        if by_key.get(name):
            source = next(by_key[key] for key in places if by_key.get(key))
            if name == "prompts.sha256":
                source = with_brackets(source, ", ".join(by_key[key] for key in _PARTS if by_key.get(key)))
            found[name, os.path.realpath(source) if Path(source).is_absolute() else source] = (source, by_key[name])
    unhashed = [by_key[key] for key in _UNHASHED if by_key.get(key)]
    if unhashed:  # where all the keys of `prompts` are the same, only these files can have changed the prompts
        keys = [key for key in DEFAULTS if key.startswith("prompts.") or key == "task.kind"]
        selection = json.dumps([by_key.get(key, DEFAULTS[key]) for key in keys])
        found["prompts", selection] = (listed(unhashed, "or"), prompts_sha256)
    return found
