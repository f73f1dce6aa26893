"""`judge`: asks a judge about saved answers, and adds its scores to their runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import Timeout

from harness.analysis.baselines import Baseline
from harness.analysis.columns import ENDS
from harness.analysis.judged import metric_name, scores_of
from harness.analysis.labels import baseline_flags
from harness.analysis.results import Results
from harness.commands import analysis
from harness.commands.judging.ledger import Ledger, find_origin, presumed_origin
from harness.commands.judging.prompts import MtBench, References, Rubric
from harness.commands.judging.protocol import (
    Fault,
    Judge,
    JudgePrompt,
    JudgeReply,
    Prompter,
    RunPlan,
    plan_pairwise,
    plan_single,
)
from harness.commands.judging.settings import JudgeCommand, JudgeSettings
from harness.errors import InputError, RunError, writing
from harness.metrics import Kind
from harness.store.layout import sweep_folder, verdicts_lock
from harness.store.saved_run import SavedRun, list_runs
from harness.store.scores import add_scores, read_scores
from harness.views.terminal.progress import TerminalObserver
from harness.wording import Note, counted


@dataclass(frozen=True)
class JudgePlan:
    """What `judge` would ask."""

    metric: str
    judgments: int  # answers to rate, or pairs of answers
    requests: int  # that would be sent
    saved: int  # requests whose verdicts are journalled already
    characters: int  # of the prompts that would be sent
    first_prompt: JudgePrompt | None
    is_presumed: bool  # the saved verdicts count only if the judge proves to be the same


class _Work:
    """What one command judges, and with which judge and prompts. Making it sends nothing and writes nothing."""

    def __init__(self, paths: Sequence[Path], command: JudgeCommand, baseline: Baseline, note: Note) -> None:
        settings = command.settings
        if baseline and not settings.is_pairwise:
            raise InputError(
                "--baseline goes with judge.mode=pairwise. To set ratings against a baseline's, judge first, and then "
                "use compare --metric NAME --baseline KEY=VALUE."
            )
        analysis.require_sources(paths, command.out, "judge")
        results = Results(*paths)
        self.metric = metric_of(settings)
        _require_free_name(self.metric, results)
        self.prompter = _prompter(settings, note)
        if settings.is_pairwise:
            self.plans = plan_pairwise(results, baseline or {"cache": "full"}, self.prompter, note)
        else:
            self.plans = plan_single(results, self.prompter, note)
        for remark in self.prompter.remarks():
            note(remark)
        self.judge = _judge(command, note)
        self.runs = _with_neighbours(results.runs)  # those that were named, and the others of their sweeps


def preview(paths: Sequence[Path], command: JudgeCommand, baseline: Baseline) -> JudgePlan:
    """Counts the requests. It sends nothing to the judge, and writes nothing."""
    work = _Work(paths, command, baseline, TerminalObserver().note)
    ledger = Ledger(work.plans, work.runs, command.settings, work.judge, presumed_origin)
    missing = ledger.missing
    return JudgePlan(
        work.metric,
        judgments=sum(len(plan.matches) for plan in work.plans),
        requests=len(missing),
        saved=len(ledger.verdicts),
        characters=sum(len(prompt.system) + len(prompt.user) for prompt in missing),
        first_prompt=next(iter(missing), None),
        is_presumed=not work.judge.is_pinned,
    )


def judge(paths: Sequence[Path], command: JudgeCommand, baseline: Baseline) -> Results:
    """Asks the judge. Scores are stored only once every prompt is asked, so that no table rests on the first few."""
    settings = command.settings
    observer = TerminalObserver(unit="requests")
    work = _Work(paths, command, baseline, observer.note)
    with observer, _locked(work.plans):
        ledger = Ledger(work.plans, work.runs, settings, work.judge, partial(find_origin, note=observer.note))
        _require_one_judge(work, ledger)
        ledger.open()
        _ask(work.judge, ledger, command, observer)
        source = {
            "judge": settings.name,
            "rubric": settings.rubric and Path(settings.rubric).name,
            "command_words": command.words and [*command.words, *baseline_flags(baseline)],
        }
        scale = Kind(low=settings.scale[0], high=settings.scale[1])
        for run, judging in ledger.judgings(work.prompter.sha256).items():
            add_scores(run.path, {work.metric: scores_of(judging, source, scale)})
    return analysis.rebuild(paths, command.out)


def _with_neighbours(runs: Sequence[SavedRun]) -> list[SavedRun]:
    named = {run.path.resolve() for run in runs}
    homes = dict.fromkeys(filter(None, (sweep_folder(run.path) for run in runs)))
    return [*runs, *(run for home in homes for run in list_runs(home) if run.path.resolve() not in named)]


def _require_one_judge(work: _Work, ledger: Ledger) -> None:
    """Refuses to leave another judge's scores in the column, on runs that this command does not judge."""
    protocol = ledger.protocol(work.prompter.sha256)
    judged = {run for plan in work.plans for run in (plan.run, plan.baseline)}
    for run in work.runs:
        scores = None if run in judged else read_scores(run.path).get(work.metric)
        if scores is None:
            continue
        judging = scores.judging
        if not (judging and judging.protocol == protocol and judging.series in ledger.origin.own_series):
            raise InputError(
                f"{run.path} has {work.metric} from another judge or other prompts, and this command would leave it "
                "beside the new scores.\nJudge all the runs that have it in one command, or name a new column by "
                "judge.label=NAME."
            )


def metric_of(settings: JudgeSettings) -> str:
    is_folder = settings.url is None and Path(settings.name).expanduser().is_dir()
    words = [Path(settings.name).expanduser().resolve().name if is_folder else settings.name]
    if settings.rubric is not None:
        words.append(Path(settings.rubric).stem)
    return metric_name(settings.label or " ".join(words), settings.is_pairwise)


def _require_free_name(name: str, results: Results) -> None:
    stored = {other: scores for metrics in results.run_metrics for other, scores in metrics.stored.items()}
    is_user_metric = name in stored and "_target_" in stored[name].source
    clashes_with_interval = any(name == other + end or other == name + end for other in stored for end in ENDS[1:])
    if is_user_metric or clashes_with_interval:
        raise InputError(f"These runs have another use for the column {name}. Name this judge's by judge.label=NAME.")


def _prompter(settings: JudgeSettings, note: Note) -> Prompter:
    references = References(settings.references, note)
    if settings.rubric is None:
        return MtBench(settings.prompts, references, note)
    rubric = Rubric(Path(settings.rubric).expanduser(), settings.is_pairwise, references)
    if settings.references is not None and not rubric.shows_references:
        raise InputError(f"judge.references would have no effect, since {settings.rubric} has no {{reference}}.")
    return rubric


def _judge(command: JudgeCommand, note: Note) -> Judge:
    # Each is imported only where it is used, since one needs an extra and the other loads torch.
    if command.settings.url is not None:
        from harness.commands.judging.served import ServedJudge

        return ServedJudge(command.settings, note)
    from harness.commands.judging.local import LocalJudge

    return LocalJudge(command.local, note)


@contextmanager
def _locked(plans: Sequence[RunPlan]) -> Iterator[None]:
    with ExitStack() as locks:
        for plan in plans:
            path = plan.run.path
            with writing(path):
                try:
                    locks.enter_context(verdicts_lock(path).acquire(blocking=False))
                except Timeout:
                    raise InputError(f"Another process is judging {path}. Wait for it to end.") from None
        yield


def _ask(judge: Judge, ledger: Ledger, command: JudgeCommand, observer: TerminalObserver) -> None:
    missing = ledger.missing
    total = len(missing) + len(ledger.verdicts)
    if ledger.verdicts:
        observer.note(f"Using {counted(len(ledger.verdicts), 'saved verdict')}, which leaves {len(missing):,} to ask.")
    if not missing:
        return

    def keep(prompt: JudgePrompt, outcome: JudgeReply | Fault) -> None:
        ledger.keep(prompt, outcome)
        observer.advanced(1)

    observer.planned(len(missing))
    observer.working_on(f"Asking {command.settings.name}")
    try:
        judge.ask(missing, command.batch_size, keep)
    except (RunError, KeyboardInterrupt, SystemExit):
        if ledger.verdicts:
            observer.say(
                f"Stopped, with {len(ledger.verdicts):,} of {total:,} verdicts saved. The same command goes on."
            )
        raise
    if not ledger.verdicts:
        raise RunError(f"No request got a reply. {next(iter(ledger.faults.values()))}")
