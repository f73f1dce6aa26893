"""Saved runs for other programs: FastChat's judge, a paper's LaTeX or Markdown, and MLflow.

An export holds only finished runs, since the others' figures are partial. It says which runs it leaves out.
"""

import datetime
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from harness.analysis.labels import held_fixed
from harness.analysis.results import Results
from harness.analysis.run_state import state_of
from harness.errors import InputError, named_place, require_extra, writing
from harness.files.text import text_sha256
from harness.files.writing import write_text
from harness.records import TurnRecord
from harness.store.saved_run import SavedRun
from harness.views.display import DisplayTable, Entry, one_line, paragraph
from harness.views.mlflow_export import log_runs
from harness.views.tables import display_tables
from harness.wording import Note, counted, listed, suggest, with_brackets

MLFLOW = "mlflow"
_FASTCHAT = "fastchat"
_LONGEST_NAME = 100  # characters of a model id
_MOST_NAMED = 8
_MARK = "Written by harness export"
_LATEX = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "·": r"\textperiodcentered{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def warn_of_unfinished(results: Results, note: Note) -> str:
    """Warns of the runs that an export leaves out, and returns that notice. It is empty if every run has finished."""
    if not results.finished.runs:
        raise InputError(
            f"{results.path} holds no finished run, and unfinished runs are not exported. "
            f"To finish them: resume {results.path}"
        )
    if results.completeness.is_complete:
        return ""
    notice = _notice(results)
    note(f"Warning: {notice}")
    return notice


def with_notice(table: DisplayTable, notice: str) -> DisplayTable:
    """Puts the notice of unfinished runs into the caption, since a paper's readers never see a comment."""
    return replace(table, caption=paragraph(notice, table.caption))


def require_format(name: str) -> None:
    if name == MLFLOW:
        require_extra("mlflow", "mlflow", "--format mlflow")
    elif name not in (_FASTCHAT, *TABLE_FORMATS):
        raise InputError(f"There is no format {name}. {suggest(name, [_FASTCHAT, *TABLE_FORMATS, MLFLOW])}")


def write_export(results: Results, format_name: str, to: str, note: Note) -> list[Path] | list[str]:
    """Returns the files, or MLflow's ids of the runs."""
    notice = warn_of_unfinished(results, note)
    finished = results.finished
    if format_name == MLFLOW:
        return log_runs(finished, to, note, notice)
    if "://" in to:
        raise InputError(f"The format {format_name} writes files, so --to names a folder. Only {MLFLOW} takes a URI.")
    if format_name == _FASTCHAT:
        texts = _answer_files(finished, note)
    else:
        tables = [with_notice(table, notice) for table in display_tables(finished)]
        texts = TABLE_FORMATS[format_name](tables, finished.caveats, note)
    return write_files(texts, Path(to).expanduser())


def write_files(texts: Mapping[str, str], folder: Path) -> list[Path]:
    files = {folder / name: text for name, text in texts.items()}
    with named_place("Name another folder by --to DIR."), writing(folder):
        for path in files:
            # An answer file has its run's id in its name, and so can only be that run's.
            if path.suffix != ".jsonl" and path.exists() and _MARK.encode() not in path.read_bytes()[:200]:
                raise InputError(f"{path} is no export of the harness, and would be overwritten. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            write_text(path, text)
    return list(files)


def _notice(results: Results) -> str:
    progress = results.completeness
    if not progress.unfinished:
        return f"{progress.sentence} The command `compare` adds what is missing."
    started = [run for run in progress.unfinished if run.manifest.status != "pending"][:_MOST_NAMED]
    names = [f"{results.labels[run.run_id]} ({state_of(run)})" for run in started]
    others = len(progress.unfinished) - len(started)
    if others:
        names.append(counted(others, "other run" if started else "run"))
    notice = f"{progress.sentence} This export leaves out {listed(names)}."
    # A ranking names the finished runs only by what tells them from one another.
    fixed = held_fixed([run.manifest for run in results.finished.runs], [run.manifest for run in results.runs])
    return f"{notice} Every finished run has {listed(fixed)}." if fixed else notice


def _answer_files(results: Results, note: Note) -> dict[str, str]:
    """FastChat's judge reads every line of a file as an answer, so no notice or caveat can go into one."""
    files = {}
    for run in results.runs:
        label = results.labels[run.run_id]
        if run not in results.answering_runs:
            note(f"Warning: {label} is left out, since its task is {run.task.kind}.")
            continue
        cut = sum(turn.finish_reason in ("overflow", "error") for turn in run.turns)
        if cut:
            note(f"Warning: {label}: {cut} turns overflowed the context, and the judge will see them empty or cut.")
        model_id = _model_id(run, label)
        # In ASCII, since FastChat opens the file in the machine's own encoding.
        files[f"{model_id}.jsonl"] = "".join(json.dumps(answer) + "\n" for answer in _answers(run, model_id))
    if not files:
        raise InputError(f"{results.path} holds no finished run of task=generate, so there are no answers to export.")
    return files


def _model_id(run: SavedRun, label: str) -> str:
    """It ends in the run's id, by which the judge's scores find their way back."""
    words = re.sub(r"[^A-Za-z0-9.]+", "_", f"{PurePath(run.manifest.model).name} {label}").strip("_.")
    return f"{words[:_LONGEST_NAME]}-{run.saved_id}"


def _answers(run: SavedRun, model_id: str) -> Iterator[dict[str, object]]:
    by_prompt: dict[str, dict[int, list[TurnRecord]]] = defaultdict(lambda: defaultdict(list))
    for turn in run.turns:
        by_prompt[turn.prompt_id][turn.sample_index].append(turn)
    for prompt_id, samples in by_prompt.items():
        yield {
            "question_id": int(prompt_id) if samples[0][0].numeric_id else prompt_id,
            "answer_id": text_sha256(f"{run.saved_id} {prompt_id}")[:22],
            "model_id": model_id,
            "choices": [
                # FastChat strips its own answers too.
                {"index": index, "turns": [turn.parts.final_response.strip() for turn in turns]}
                for index, turns in sorted(samples.items())
            ],
            "tstamp": datetime.datetime.fromisoformat(str(run.manifest.ended)).timestamp(),
        }


def _in_latex(tables: Sequence[DisplayTable], caveats: Sequence[str], note: Note) -> dict[str, str]:
    head = [rf"% {_MARK}. It needs \usepackage{{booktabs,graphicx}}."]
    head += [f"% {one_line(caveat)}" for caveat in caveats]
    files = {f"{table.name}.tex": _latex_table(table) for table in tables}
    foreign = re.search("[^\0-\u017f\u2013-\u2026]", "".join(line for lines in files.values() for line in lines))
    if foreign:
        note(f"Warning: a label holds {foreign[0]}, which pdfLaTeX may lack. Use LuaLaTeX or XeLaTeX, or edit it.")
    return {name: _text([*head, *lines]) for name, lines in files.items()}


def _latex_table(table: DisplayTable) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def shown(entry: Entry, is_number: bool) -> str:
        text = _latex(entry.text, is_number)
        below = _latex(entry.below, is_number)
        if entry.is_best:
            text = rf"\textbf{{{text}}}"
        return rf"{text} {{\scriptsize ({below})}}" if below else text

    leading = len(table.names)
    return [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(table.title)}. {_latex(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * leading}{'r' * len(table.headings)}}}",
        r"\toprule",
        line(map(_latex, (*table.names, *table.headings))),
        r"\midrule",
        *(line(shown(entry, index >= leading) for index, entry in enumerate(row)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def _latex(text: str, is_number: bool = False) -> str:
    escaped = one_line(text).translate(_LATEX)
    return escaped.replace("-", "$-$") if is_number else escaped


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _in_markdown(tables: Sequence[DisplayTable], caveats: Sequence[str], note: Note) -> dict[str, str]:
    tail = ["", *(f"- {_markdown(caveat)}" for caveat in caveats)] if caveats else []
    head = [f"<!-- {_MARK}. -->", ""]
    return {f"{table.name}.md": _text([*head, *_markdown_table(table), *tail]) for table in tables}


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", one_line(text))


def _markdown_table(table: DisplayTable) -> list[str]:
    rows = [
        list(map(_markdown, (*table.names, *table.headings))),
        ["---"] * len(table.names) + ["--:"] * len(table.headings),
        *(list(map(_markdown_entry, row)) for row in table.rows),
    ]
    return [
        f"**{_markdown(table.title)}**",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        _markdown(table.caption),
    ]


def _markdown_entry(entry: Entry) -> str:
    text = _markdown(entry.text)
    return with_brackets(f"**{text}**" if entry.is_best else text, _markdown(entry.below))


# Each makes the text of a file for each table, by the file's name.
TABLE_FORMATS = {"latex": _in_latex, "markdown": _in_markdown}
