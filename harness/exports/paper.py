"""The report's tables in LaTeX and Markdown, a file for each. The caveats go with them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.reporting.display import DisplayTable, Entry
from harness.reporting.display_tables import display_tables
from harness.results.collection import Results
from harness.wording import Note, with_brackets

MARK = "Written by harness export"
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


def latex_files(results: Results, note: Note, notice: str) -> dict[str, str]:
    return _in_latex(_tables(results, notice), results.caveats, note)


def markdown_files(results: Results, note: Note, notice: str) -> dict[str, str]:
    return _in_markdown(_tables(results, notice), results.caveats, note)


def _in_latex(tables: Sequence[DisplayTable], caveats: Sequence[str], note: Note) -> dict[str, str]:
    head = [rf"% {MARK}. It needs \usepackage{{booktabs,graphicx}}."]
    head += [f"% {_one_line(caveat)}" for caveat in caveats]
    files = {f"{table.name}.tex": _latex_table(table) for table in tables}
    foreign = re.search("[^\0-\u017f\u2013-\u2026]", "".join(line for lines in files.values() for line in lines))
    if foreign:
        note(f"Warning: a label holds {foreign[0]}, which pdfLaTeX may lack. Use LuaLaTeX or XeLaTeX, or edit it.")
    return {name: _text([*head, *lines]) for name, lines in files.items()}


def _in_markdown(tables: Sequence[DisplayTable], caveats: Sequence[str], note: Note) -> dict[str, str]:
    tail = [f"- {_markdown(caveat)}" for caveat in caveats]
    if tail:
        tail.insert(0, "")
    head = [f"<!-- {MARK}. -->", ""]
    return {f"{table.name}.md": _text([*head, *_markdown_table(table), *tail]) for table in tables}


# Each gives the text of a file for each table, by its name.
TABLE_FORMATS = {"latex": _in_latex, "markdown": _in_markdown}


def with_notice(table: DisplayTable, notice: str) -> DisplayTable:
    """Puts the notice of unfinished runs into the caption, since a paper's readers never see a comment."""
    return replace(table, caption=f"{notice} {table.caption}".strip())


def _tables(results: Results, notice: str) -> list[DisplayTable]:
    return [with_notice(table, notice) for table in display_tables(results)]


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


def _latex(text: str, is_number: bool = False) -> str:
    escaped = _one_line(text).translate(_LATEX)
    return escaped.replace("-", "$-$") if is_number else escaped


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
