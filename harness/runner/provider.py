"""What answers a run's prompts. `settings/providers.py` lists the kinds, and each is imported when it is needed."""

import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from harness.cache import Full
from harness.errors import InputError
from harness.prompts.templates.selection import choose_served_template
from harness.prompts.templates.template import Template
from harness.runner.cells import Cell
from harness.runner.driver import Driver
from harness.runner.folder_constraints import FolderConstraints
from harness.runner.observer import Observer
from harness.runner.plan import Plan, PlannedRun
from harness.runner.recorder import RunRecorder, Worker
from harness.schema import replaced
from harness.settings.model import ModelSettings, ResolvedModelSettings
from harness.settings.prompts import GENERATED
from harness.settings.providers import provider_kind
from harness.settings.run import Settings
from harness.settings.sampling import SamplingSettings
from harness.settings.spec import RunSpec
from harness.wording import Note


class Provider:
    """A provider that gives only text need define no more than `run`."""

    # The keys of `sampling` that its `run` applies, besides `samples`. `plan` refuses any other that is set.
    applies: ClassVar[tuple[str, ...]] = ()

    def __init__(self, observer: Observer, runs_here: bool) -> None:
        self.observer = observer
        self.runs_here = runs_here  # and not on the machines of a cluster

    def on_this_machine(self, cell: Cell) -> Settings:
        """Adapts what a saved run left to its own machine."""
        return cell.settings

    def plan(self, cell: Cell, folder: FolderConstraints) -> Driver:
        """Fills in what the settings leave open, and refuses what cannot work. It loads and sends nothing."""
        spec, template = resolve_for_text(cell.settings, self.observer.note, cell.template_source)
        for name, value in spec.sampling:
            if name not in (*self.applies, "samples") and value != getattr(SamplingSettings(), name):
                raise InputError(
                    f"sampling.{name} cannot be applied by model.server={spec.model.server}. Leave it out."
                )
        return Driver(spec, cell.prompts, template)

    def check(self, runs: Sequence[PlannedRun], plan: Plan) -> None:
        """Refuses, before anything is written, the bad input that only the weights or a server can show.

        `runs` are those of its own that are unfinished.
        """

    def run(self, recorders: Sequence[RunRecorder], plan: Plan, worker: Worker, activity: str) -> None:
        """Fills the journals of a group of the plan's runs. An error fails those of them that are unfinished.

        `activity` names the group, for `observer.working_on`.
        """
        raise NotImplementedError

    def end_plan(self) -> None:
        """Forgets what held only for the last plan."""


class Providers:
    """One command's providers. Each keeps what it has opened or loaded."""

    def __init__(self, observer: Observer, runs_here: bool = True) -> None:
        self.observer = observer
        self._runs_here = runs_here
        self._made: dict[str, Provider] = {}

    def of(self, model: ModelSettings) -> Provider:
        name = provider_kind(model.server).provider
        if name not in self._made:
            self._made[name] = pkgutil.resolve_name(name)(self.observer, self._runs_here)
        return self._made[name]

    def check(self, plan: Plan) -> None:
        by_provider = defaultdict(list)
        for run in plan.unfinished():
            by_provider[self.of(run.spec.model)].append(run)
        for provider, runs in by_provider.items():
            provider.check(runs, plan)

    def end_plan(self) -> None:
        for provider in self._made.values():
            provider.end_plan()


def resolve_for_text(asked: Settings, note: Note, template_source: str | None = None) -> tuple[RunSpec, Template]:
    """Resolves the settings for a provider that shows no tokenizer, logits or cache."""
    _require_only_text(asked)
    choice = choose_served_template(asked.template, template_source)
    if choice.note:
        note(choice.note)
    # Every key counts as set, since there is no checkpoint to fill one.
    sampling = SamplingSettings.model_construct(**dict(asked.sampling))
    spec = RunSpec.of(asked, ResolvedModelSettings.model_construct(**dict(asked.model)))
    return replaced(spec, template=choice.settings, sampling=sampling), choice.template


def _require_only_text(settings: Settings) -> None:
    cache = settings.cache
    if type(cache) is not Full or not cache.retention().is_plain:
        asked = "cache.bits" if type(cache) is Full else f"cache={cache.name}"
        raise InputError(
            f"{asked} cannot run on a server, which keeps its own cache. Use cache=full, or a local model."
        )
    if not settings.task.answers_prompts:
        need = "the model's logits" if settings.task.scores_text else "the model's tokens and cache"
        raise InputError(
            f"task={settings.task.kind} needs {need}, and a server gives only text. "
            "Use task=generate, or a local model."
        )
    if settings.runner.on_overflow != "stop":
        raise InputError(
            f"runner.on_overflow={settings.runner.on_overflow} needs the model's tokenizer and context, which are the "
            "server's. Type runner.on_overflow=stop, or use a local model."
        )
    if settings.prompts.benchmark in GENERATED:
        raise InputError(
            f"prompts={settings.prompts.benchmark} sizes its prompts by a tokenizer, and a server shows none. "
            "Use a local model, or prompts=ruler, whose prompts come with their lengths."
        )
