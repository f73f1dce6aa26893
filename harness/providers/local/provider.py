"""The engine as a provider. The last model stays loaded."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from harness.analysis.baselines import Pair
from harness.devices import has_device
from harness.engine.loaded_model import ModelSlot
from harness.engine.models.checkpoint import Checkpoint, PositionScheme, open_checkpoint, with_context
from harness.engine.models.sources import full_name
from harness.errors import InputError
from harness.prompts.templates.template import PLAIN_TEMPLATES
from harness.providers.local.driver import EngineDriver, engine_driver
from harness.providers.local.group_runner import GroupRunner
from harness.providers.local.interleaving import InterleavedRunner
from harness.providers.local.memory import BatchLimits
from harness.providers.local.resolution import (
    check_added_tokens,
    check_lengths,
    check_prefill_only,
    with_model,
    with_saved_defaults,
    with_schedule,
    with_template,
)
from harness.runner.cells import Cell
from harness.runner.driver import Driver
from harness.runner.folder_constraints import FolderConstraints
from harness.runner.observer import Observer
from harness.runner.pairs import planned_pairs
from harness.runner.plan import Plan, PlannedRun
from harness.runner.provider import Provider, Providers
from harness.runner.recorder import RunRecorder, Worker
from harness.schema import replaced
from harness.settings import ModelSettings
from harness.settings.run import Settings
from harness.store.saved_run import SavedRun


class EngineProvider(Provider):
    def __init__(self, observer: Observer, runs_here: bool) -> None:
        super().__init__(observer, runs_here)
        self.models = ModelSlot(observer.working_on)
        self._held: tuple[ModelSettings, GroupRunner] | None = None
        self._pairs: list[Pair] | None = None  # of the plan
        self._open = cache(partial(open_checkpoint, runs_here=runs_here))
        self._shortened: dict[tuple[ModelSettings, int], Checkpoint] = {}

    def on_this_machine(self, cell: Cell) -> Settings:
        model = cell.settings.model
        if not (cell.device_was_auto and self.runs_here) or has_device(model.device):
            return cell.settings
        self.observer.note(f"Warning: the saved runs used {model.device}, which this machine lacks.")
        return replaced(cell.settings, model=replaced(model, device="auto"))

    def plan(self, cell: Cell, folder: FolderConstraints) -> Driver:
        note = self.observer.note
        asked = folder.with_model_choices(cell.settings, full_name)
        checkpoint = self._with_saved_context(self._open(asked.model), [cell.origin] if cell.origin else folder.saved)
        spec = with_model(asked, checkpoint, note, self.runs_here)
        spec = with_saved_defaults(spec, folder.saved, note)
        if spec.model != checkpoint.settings:
            checkpoint = replace(checkpoint, settings=replaced(checkpoint.settings, cuda_graphs=spec.model.cuda_graphs))
        spec = with_schedule(spec, cell.prompts, note)
        if spec.task.answers_prompts:
            check_lengths(cell.prompts, spec.template.system)
            check_added_tokens(checkpoint, cell.prompts)
        template = PLAIN_TEMPLATES["raw"]
        if "template" not in spec.task.unused_keys:
            spec, template = with_template(spec, checkpoint, note, cell.template_source, cell.prompts)
        check_prefill_only(spec, cell.prompts, checkpoint)
        driver: type[EngineDriver] = pkgutil.resolve_name(spec.task.driver)
        return driver(spec, cell.prompts, template, checkpoint)

    def _with_saved_context(self, checkpoint: Checkpoint, saved: Sequence[SavedRun]) -> Checkpoint:
        """Holds a model to the context that its saved runs had, so that the runs of one folder compare."""
        model = checkpoint.settings
        ours = PositionScheme.of(checkpoint.config).context
        contexts = [
            run.manifest.trained_context or ours
            for run in saved
            if run.turn_count
            and (run.manifest.model_commit, run.manifest.model_sha256) == (model.revision, model.sha256)
        ]
        context = min(contexts, default=ours)
        if context >= ours or not (model.revision or model.sha256):
            return checkpoint
        if (model, context) not in self._shortened:
            self.observer.note(
                f"Warning: the saved runs took {context:,} tokens as the context of {model.name}, so these do too. "
                f"For all {ours:,}, give their command a new out."
            )
            config = with_context(checkpoint.whole_config, context)
            self._shortened[model, context] = replace(checkpoint, whole_config=config)
        return self._shortened[model, context]

    def check(self, runs: Sequence[PlannedRun], plan: Plan) -> None:
        """Loads a sweep's only model."""
        if len({run.spec.model for run in plan.runs}) == 1:
            try:
                model = self.models.get(engine_driver(runs[0]).checkpoint)
            except InputError:
                raise
            except Exception:
                return  # the runs record it
            for run in runs:
                model.backend(run.spec.cache)

    def run(self, recorders: Sequence[RunRecorder], plan: Plan, worker: Worker, activity: str) -> None:
        if recorders[0].run.driver.takes_turns:
            self._held = None
            InterleavedRunner(self.models, self.observer, plan.saved).run(recorders)
        else:
            if self._pairs is None:
                self._pairs = planned_pairs(plan)
            self._group_runner(recorders[0].run, plan, worker).run(recorders, activity, self._pairs)

    def end_plan(self) -> None:
        self._held = None
        self._pairs = None

    def _group_runner(self, run: PlannedRun, plan: Plan, worker: Worker) -> GroupRunner:
        settings = run.spec.model
        if self._held is None or self._held[0] != settings:
            self._held = None  # it holds the last model, which is freed before the next loads
            model = self.models.get(engine_driver(run).checkpoint)
            left = [peer for peer in plan.unfinished() if peer.spec.model == settings]
            limits = BatchLimits.of_loaded(model, left, plan.saved, worker.on_machine)
            self._held = (settings, GroupRunner(model, left, limits, self.observer))
        return self._held[1]


def model_slot(providers: Providers, model: ModelSettings) -> ModelSlot:
    """Where a local model is held, so that the passes after its runs need not load it again."""
    provider = providers.of(model)
    assert isinstance(provider, EngineProvider)
    return provider.models
