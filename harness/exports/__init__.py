"""Saved runs for other programs: FastChat's judge, and papers."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from harness.errors import InputError, WriteError, writing
from harness.exports.fastchat import answer_files
from harness.exports.paper import MARK, latex_files, markdown_files
from harness.files.atomic import write_text
from harness.results.collection import Results
from harness.wording import Note, suggest

# Each gives the text of its files, by name.
_FORMATS: Mapping[str, Callable[[Results, Note], dict[str, str]]] = {
    "fastchat": answer_files,
    "latex": latex_files,
    "markdown": markdown_files,
}


def require_format(name: str) -> None:
    if name not in _FORMATS:
        raise InputError(f"There is no format {name}. {suggest(name, _FORMATS)}")


def write_export(results: Results, format_name: str, folder: Path, note: Note) -> list[Path]:
    files = {folder / name: text for name, text in _FORMATS[format_name](results, note).items()}
    try:
        with writing(folder):
            _require_own(files)
            folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            write_text(path, text)
    except WriteError as error:
        raise InputError(f"{error} Name another folder by --to DIR.") from error
    return list(files)


def _require_own(paths: Iterable[Path]) -> None:
    for path in paths:
        # An answer file has its run's id in its name, and so can only be that run's.
        if path.suffix != ".jsonl" and path.exists() and MARK.encode() not in path.read_bytes()[:200]:
            raise InputError(f"{path} is no export of the harness, and would be overwritten. Name another folder.")
