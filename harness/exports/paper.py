"""The report's tables in LaTeX and Markdown, a file for each. The caveats go with them."""

import re
from collections.abc import Iterable

from harness.files.text import Note
from harness.reporting.display_tables import Cell, Sheet, sheets
from harness.results.collection import Results

MARK = "Written by harness export"
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "·": r"\textperiodcentered{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}


def latex_files(results: Results, note: Note) -> dict[str, str]:
    head = [rf"% {MARK}. It needs \usepackage{{booktabs,graphicx}}."]
    head += [f"% {_one_line(caveat)}" for caveat in results.caveats]
    tables = {f"{sheet.name}.tex": _latex_table(sheet) for sheet in sheets(results)}
    if foreign := re.search("[^\0-\u017f\u2013-\u2026]", "".join(line for lines in tables.values() for line in lines)):
        note(f"Warning: a label holds {foreign[0]}, which pdfLaTeX may lack. Use LuaLaTeX or XeLaTeX, or edit it.")
    return {name: _text([*head, *lines]) for name, lines in tables.items()}


def markdown_files(results: Results, note: Note) -> dict[str, str]:
    tail = [""] * bool(results.caveats) + [f"- {_markdown(caveat)}" for caveat in results.caveats]
    head = [f"<!-- {MARK}. -->", ""]
    return {f"{sheet.name}.md": _text([*head, *_markdown_table(sheet), *tail]) for sheet in sheets(results)}


def _latex_table(sheet: Sheet) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def shown(cell: Cell, is_number: bool) -> str:
        text, below = (_latex(part, is_number) for part in (cell.text, cell.below))
        return text + rf" {{\scriptsize ({below})}}" * bool(below)

    leading = len(sheet.names)
    return [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(sheet.title)}. {_latex(sheet.caption)}}}",
        rf"\label{{tab:{sheet.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * leading}{'r' * len(sheet.headings)}}}",
        r"\toprule",
        line(map(_latex, (*sheet.names, *sheet.headings))),
        r"\midrule",
        *(line(shown(cell, index >= leading) for index, cell in enumerate(row)) for row in sheet.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def _markdown_table(sheet: Sheet) -> list[str]:
    rows = [
        list(map(_markdown, (*sheet.names, *sheet.headings))),
        ["---"] * len(sheet.names) + ["--:"] * len(sheet.headings),
        *([_markdown(cell.text + f" ({cell.below})" * bool(cell.below)) for cell in row] for row in sheet.rows),
    ]
    return [
        f"**{_markdown(sheet.title)}**",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        _markdown(sheet.caption),
    ]


def _latex(text: str, is_number: bool = False) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in _one_line(text))
    return escaped.replace("-", "$-$") if is_number else escaped


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
