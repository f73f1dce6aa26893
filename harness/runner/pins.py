"""What a folder's saved runs settle for the runs that resume or join them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from harness.engine.checkpoint import full_name
from harness.errors import InputError
from harness.results.saved import RunFolder
from harness.runner import identity
from harness.settings import Settings, dotted

# The keys that are resolved together, each with the keys whose asked values decided them.
_RESOLVED = {
    ("model.revision",): ("model.name", "model.revision"),
    ("model.dtype",): ("model.name", "model.revision", "model.dtype", "model.device"),
    ("template.kind", "template.name"): ("model.name", "model.revision", "template.kind"),
    ("template.date",): ("template.date",),
}
# Content that lies outside the settings, with the keys that say where.
_CONTENT = {
    "prompts_sha256": ("prompts.path", "prompts.name", "prompts.url", "prompts.limit", "prompts.categories"),
    "template.sha256": ("template.path",),
    "model.sha256": ("model.name",),
}


class Pins:
    def __init__(self, saved: Sequence[RunFolder]) -> None:
        self._resolved: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._content: dict[tuple[str, str], tuple[str, RunFolder]] = {}
        self._by_identity: dict[str, list[RunFolder]] = defaultdict(list)
        for run in saved:
            settings = run.manifest["settings"]
            asked = settings | run.manifest["resolved_from"] | {"model.name": settings["model.name"]}
            for keys, deciding in _RESOLVED.items():
                if keys[0] in run.manifest["resolved_from"] and settings.get(keys[0]) is not None:
                    question = (keys, *(asked.get(key) for key in deciding))
                    self._resolved.setdefault(question, {key: settings.get(key) for key in keys})
            for place, content in _contents(settings, run.manifest["prompts_sha256"]).items():
                self._content.setdefault(place, (content, run))
            tokens = identity.token_identity(settings, run.manifest["prompts_sha256"], run.template_source())
            self._by_identity[tokens].append(run)

    def applied(self, settings: Settings) -> Settings:
        """With the commit, dtype, template and date that the first start resolved."""
        asked = dotted(settings.as_tree()) | {"model.name": full_name(settings.model.name)}
        for keys, deciding in _RESOLVED.items():
            values = self._resolved.get((keys, *(asked[key] for key in deciding)), {})
            group = keys[0].partition(".")[0]
            if group != "template" or settings.task.kind == "generate":
                update = {key.partition(".")[2]: value for key, value in values.items()}
                settings = settings.model_copy(update={group: getattr(settings, group).model_copy(update=update)})
        return settings

    def alike(self, token_identity: str) -> list[RunFolder]:
        return self._by_identity.get(token_identity, [])

    def require_same_content(self, effective: Mapping[str, Any], prompts_sha256: str) -> None:
        """Otherwise the tables would hold runs that look alike and are not."""
        for place, content in _contents(effective, prompts_sha256).items():
            saved, run = self._content.get(place, (content, None))
            if run is not None and saved != content:
                source = next(filter(None, (effective.get(key) for key in _CONTENT[place[0]])))
                out = run.path.parent.parent
                raise InputError(
                    f"{source} has changed since the runs in {out} began, so they cannot share a folder with it.\n"
                    f"Name a new out, or finish those runs as they were saved: resume {out}"
                )


def _contents(effective: Mapping[str, Any], prompts_sha256: str) -> dict[tuple[str, str], str]:
    values = {**effective, "prompts_sha256": None if effective.get("prompts.message") else prompts_sha256}
    return {
        (name, str([values.get(key) for key in where])): values[name]
        for name, where in _CONTENT.items()
        if values.get(name)
    }
