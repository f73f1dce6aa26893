"""Splits the arguments into a command, Hydra's flags, the harness's own, and settings."""

import argparse
import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from harness.config import hydra_bridge
from harness.errors import InputError
from harness.settings import Settings
from harness.settings.keys import GROUPS, KNOWN_KEYS
from harness.settings.other_tools import OTHER_NAMES, other_name
from harness.wording import listed, nearest, suggest

_SETTING_FLAG = re.compile(r"--(\w+[./][^=]*|" + "|".join((*Settings.model_fields, "experiment")) + ")")
_SETTINGS = "KEY=VALUE"
# What `harness COMMAND --help` says: the command's arguments, and what it does.
COMMANDS = {
    "rerun": (f"PATH [{_SETTINGS} ...]", "Repeats a saved sweep or run into a new folder. Keys change its settings."),
    "resume": (f"PATH [{_SETTINGS} ...]", "Finishes a saved sweep in its own folder."),
    "compare": (
        "PATH ... [out=DIR] [model.name=NAME] [model.device=DEVICE]",
        "Pairs saved runs with a baseline and shows what each cache costs. With --metric, it ranks their settings.",
    ),
    "report": (
        "PATH ... [out=DIR] [metrics=NAME]",
        "Rebuilds the tables, figures and page of saved runs. It can add metrics or a judge's scores first.",
    ),
    "judge": (
        "PATH ... judge.name=NAME [judge.url=ADDRESS] [judge.mode=pairwise] [judge.KEY=VALUE ...]",
        "Has a model judge the answers of saved runs, by MT-Bench's protocol or by your own judge.rubric=FILE. "
        "With judge.url it is a server's model, and judge.api_key_env names the variable that holds the key. "
        "Without, it is a local one.",
    ),
    "export": ("PATH ...", "Writes finished runs as answers for FastChat's judge, tables for a paper, or MLflow runs."),
    "plot": (
        "PATH ... --x NAME --y NAME --to FILE",
        "Draws any metric or column against any key, column or meta. field, and saves its data beside it.",
    ),
    "list": ("[DIR]", "Lists the sweeps below a folder (default: outputs), each with its status and its finding."),
    "diff": ("A B", "Shows the settings, versions, code and results in which two saved runs differ."),
    "show": ("PATH ... --id ID", "Prints the turns of one prompt whole, with each run's answer."),
    "kept": (
        "PATH ... [model.name=NAME] [model.device=DEVICE]",
        "Shows a turn's context with each token shaded by the share of heads that held it as the answer began. "
        "By default it takes the turn on which the runs differ most, and each run that evicted.",
    ),
    "chat": (f"[{_SETTINGS} ...]", "Talks to a model in the terminal. Type /help there for its commands."),
    "templates": (
        f"[NAME ...] [{_SETTINGS} ...]",
        "Lists the conversation templates, or shows one conversation through each that is named.",
    ),
}
_EPILOGS = {
    "judge": "Its other keys are judge.label, judge.prompts, judge.references, judge.scale, judge.max_new_tokens, "
    "judge.server, judge.timeout_s, judge.retries, judge.fields.NAME, runner.batch_size and out. A local judge also "
    "takes the keys of model and template."
}
SAVED_COMMANDS = ("rerun", "resume")
_RANKING = ("compare", "report", "export")
ANALYSES = (*_RANKING, "plot", "judge", "kept")
LOOKUPS = ("list", "diff", "show")  # these take folders and no settings
# None stands for a sweep, which has no command word.
_MAKE_RUNS = (None, *SAVED_COMMANDS)
_READ_CONFIGS = (None, *(command for command in COMMANDS if command not in LOOKUPS))


@dataclass(frozen=True)
class Flag:
    names: str
    commands: tuple[str | None, ...]
    help: str
    value: str | None = None  # what to call its value, if it takes one
    repeats: bool = False

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        names = self.names.split()
        if self.value is None:
            parser.add_argument(*names, action="store_true", help=self.help)
        elif self.repeats:
            parser.add_argument(*names, action="append", default=[], metavar=self.value, help=self.help)
        else:
            parser.add_argument(*names, metavar=self.value, help=self.help)


FLAGS = (
    Flag("--verify", ("rerun",), "compare every token with the saved ones"),
    Flag(
        "--baseline",
        ("compare", "judge"),
        "a setting that the baselines have (default: cache=full)",
        _SETTINGS,
        repeats=True,
    ),
    Flag("--within", ("compare",), "name the smallest cache within this bound, as kl=0.02", "NAME=X", repeats=True),
    Flag("--scores", ("report",), "add the scores in this file to the runs", "FILE", repeats=True),
    Flag("--format", ("export",), "fastchat, latex, markdown or mlflow", "FORMAT"),
    Flag("--to", ("export", "plot"), "export's folder or MLflow URI, or plot's PDF, SVG or PNG file", "PLACE"),
    Flag("--rows", ("export",), "write one table, with a row for each value of these keys", "NAME,..."),
    Flag("--columns", ("export",), "with --rows, give it a column for each value of this key", "NAME"),
    Flag("--x", ("plot",), "the key, column or meta. field along the horizontal axis", "NAME"),
    Flag("--y", ("plot",), "the metric or column along the vertical axis", "NAME"),
    Flag("--hue", ("plot",), "draw a line for each value of this key", "NAME"),
    Flag("--facet", ("plot",), "draw a panel for each value of these keys", "NAME,..."),
    Flag("--xlabel", ("plot",), "the text along the horizontal axis", "TEXT"),
    Flag("--ylabel", ("plot",), "the text along the vertical axis", "TEXT"),
    Flag("--title", ("plot",), "the text above the figure", "TEXT"),
    Flag("--log", ("plot",), "make this axis logarithmic; give it twice for both", "x|y", repeats=True),
    Flag("--metric", _RANKING, "rank the settings by this metric; with --rows, what the table holds", "NAME"),
    Flag("--ascending", _RANKING, "with --metric, put the lowest first"),
    Flag("--id", ("show", "kept"), "the prompt's id, as on the page and in the column prompt_id", "ID"),
    Flag("--turn", ("show", "kept"), "print only this one of its turns, counted from 0", "N"),
    Flag("--sample", ("kept",), "take this one of the turn's samples, counted from 0", "N"),
    Flag("--run-id", ("kept",), "show only the runs with this id, label or cache", "RUN"),
    Flag("--all", ("kept",), "print every token, and fold nothing"),
    Flag("--json", ("chat",), "read requests and write answers as lines of JSON"),
    Flag("--multirun -m", _MAKE_RUNS, "sweep over comma-separated values"),
    Flag("--dry-run", (*_MAKE_RUNS, "judge"), "show what there is to do and the first prompt, and stop"),
    Flag("--cfg -c", _MAKE_RUNS, "print the settings of each cell, and stop", "job"),
    Flag("--config", (None, "chat", "templates"), "start from this YAML file", "FILE", repeats=True),
    Flag("--verbose", (*_MAKE_RUNS, "chat", "compare"), "print each prompt, and a comparison's every table"),
    Flag("--trust-code", _READ_CONFIGS, "let a config file run outside code, or name a server"),
    Flag("--config-dir -cd", _READ_CONFIGS, "look for more options in this folder", "DIR"),
)


def parser_of_all_flags() -> argparse.ArgumentParser:
    """A parser for Hydra's flags and ours. A flag may stand before its command, so all are read together."""
    parser = hydra_bridge.argument_parser()
    parser.allow_abbrev = False
    parser.add_argument("--version", action="store_true")
    hydra_usage = parser.format_usage()
    for flag in FLAGS:
        if not re.search(rf"\[{flag.names.split()[0]}[ \]]", hydra_usage):
            flag.add_to(parser)
    return parser


def subcommand_parsers() -> Mapping[str, argparse.ArgumentParser]:
    subcommands = argparse.ArgumentParser("harness").add_subparsers(prog="harness")
    for command, (arguments, description) in COMMANDS.items():
        parser = subcommands.add_parser(
            command,
            usage=f"%(prog)s {arguments} [options]",
            description=description,
            epilog=None if command in LOOKUPS else _EPILOGS.get(command, "`harness --help` lists the keys."),
        )
        for flag in FLAGS:
            if command in flag.commands:
                flag.add_to(parser)
    return subcommands.choices


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the command line.

    Besides the flags, the result has `command`, `path`, `names`, `overrides` and `settings` (--KEY VALUE).
    """
    parser = parser_of_all_flags()
    parser.error = _refuse  # type: ignore[method-assign]
    known = re.findall(r"(?<=\[)--?[\w-]+", parser.format_usage())

    settings, rest = _take_settings(arguments, known)
    flags, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        names = [word.partition("=")[0] for word in rest if word in unknown and re.match(r"--?[^\d.]", word)]
        of_other_commands = [flag.names for flag in FLAGS if {None, *rest}.isdisjoint(flag.commands)]
        usable = [name for name in known if name not in of_other_commands]
        raise InputError("\n".join(_no_such_flag(name, usable) for name in names or unknown[:1]))
    flags.overrides += [f"{key}={text}" for key, text in settings if key.startswith("hydra")]
    flags.settings = [(key, text) for key, text in settings if not key.startswith("hydra")]
    _take_command(flags)
    if flags.verbose and flags.command != "compare":  # which feeds no prompt of its own
        flags.settings.append(("runner.verbose", "true"))
    if not flags.help:
        _require_flags_of_command(flags)
        _require_consistent(flags)
        if flags.command in LOOKUPS:
            _require_only_folders(flags)
    return flags


def _no_such_flag(flag: str, known: Sequence[str]) -> str:
    leaves = {f"--{key.rpartition('.')[2]}": f"--{key}" for key in sorted(KNOWN_KEYS)}
    flags = [*(name for name in known if "--" in name), *(f"--{name}" for name in OTHER_NAMES)]
    meant = leaves.get(f"--{flag.lstrip('-').replace('-', '_')}") or nearest(flag, flags)
    return f"There is no flag {flag}. " + (f"Did you mean {meant}?" if meant else "--help lists the flags and keys.")


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message.removeprefix('argument ')}.")


def _take_settings(arguments: Sequence[str], known: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Takes the --KEY VALUE pairs out of the arguments. argparse cannot, because a value may begin with a dash."""
    settings = []
    rest = []
    words = deque(arguments)
    while words:
        word = words.popleft()
        name, equals, text = word.partition("=")
        if not _is_setting(name):
            rest.append(word)
            continue
        key = name.removeprefix("--")
        settings.append((key, text if equals else _take_value(key, words, known)))
    return settings, rest


def _is_setting(word: str) -> bool:
    return bool(_SETTING_FLAG.fullmatch(word) or (word.startswith("--") and other_name(word[2:])))


def _take_value(key: str, words: deque[str], known: Sequence[str]) -> str:
    other = other_name(key)
    if other and other.is_switch:
        return words.popleft() if words and words[0].lower() in ("true", "false") else "true"
    if not words or words[0] in known or _is_setting(words[0]):
        raise InputError(f"--{key} needs a value after it.")
    return words.popleft()


def _take_command(flags: argparse.Namespace) -> None:
    flags.command = None
    flags.path = None
    flags.names = []
    if not flags.overrides:
        return
    first = flags.overrides[0]
    if first in COMMANDS:
        flags.command = flags.overrides.pop(0)
    if first == "templates":
        flags.names = [word for word in flags.overrides if "=" not in word]
        flags.overrides = [word for word in flags.overrides if "=" in word]
    elif first in ANALYSES:
        flags.names = [word for word in flags.overrides if _is_name(word, os.path.isdir)]
        flags.overrides = [word for word in flags.overrides if word not in flags.names]
        if not flags.names and not flags.help:
            raise InputError(f"{first} needs the folder of a saved sweep or run: {first} PATH ...")
    elif first in LOOKUPS:
        flags.names = [word for word in flags.overrides if _is_name(word, os.path.exists)]
        flags.overrides = [word for word in flags.overrides if word not in flags.names]
    elif first in SAVED_COMMANDS:
        if not flags.overrides and not flags.help:
            raise InputError(f"{first} needs the folder of a saved sweep or run: {first} PATH")
        flags.path = flags.overrides.pop(0) if flags.overrides else None
    elif re.fullmatch(r"[a-z]+", first) and first not in (*COMMANDS, *GROUPS, *KNOWN_KEYS, "experiment"):
        raise InputError(f"There is no command {first}. {suggest(first, COMMANDS)}")


def _is_name(word: str, is_there: Callable[[str], bool]) -> bool:
    """Tells a path from a setting. pathlib's own tests would raise on a setting that is too long for a path."""
    return "=" not in word or is_there(word)


def _require_flags_of_command(flags: argparse.Namespace) -> None:
    for flag in FLAGS:
        name = flag.names.split()[0]
        is_given = getattr(flags, name.removeprefix("--").replace("-", "_")) not in (None, False, [])
        if is_given and flags.command not in flag.commands:
            owners = listed([command or "runs" for command in flag.commands], "or")
            example = " ".join(filter(None, [flag.commands[0], "--help"]))
            raise InputError(
                f"{name} goes with {owners}, and not with {flags.command or 'a new run'}. See `{example}`."
            )


def _require_only_folders(flags: argparse.Namespace) -> None:
    others = [*flags.overrides, *(f"--{key}" for key, _ in flags.settings)]
    if flags.config_name or flags.config_path:
        others.append("config")
    if others:
        raise InputError(f"{flags.command} takes only folders, and no {others[0]}.")
    if flags.command == "list" and len(flags.names) > 1:
        raise InputError("list takes one folder, and finds the sweeps at any depth below it: list [DIR]")
    if flags.command == "diff" and len(flags.names) != 2:
        raise InputError("diff needs the folders of two saved runs: diff A B")
    if flags.command == "show" and (not flags.names or flags.id is None):
        raise InputError("show needs the folder of a saved sweep or run, and a prompt's id: show PATH ... --id ID")


def _require_consistent(flags: argparse.Namespace) -> None:
    if flags.experimental_rerun:
        raise InputError(
            "--experimental-rerun reads Hydra's pickles, which the harness does not write. Use rerun PATH."
        )
    if (flags.package or flags.resolve) and not flags.cfg:
        raise InputError("--package and --resolve go with --cfg job.")
    for noun, number in (("turn", flags.turn), ("sample", flags.sample)):
        if number is not None and not re.fullmatch("[0-9]{1,9}", number):
            raise InputError(f"--{noun} takes a {noun}'s number, counted from 0, and not {number}.")
    if flags.ascending and not flags.metric:
        raise InputError("--ascending goes with --metric NAME.")
    if flags.within and flags.metric:
        raise InputError("--metric ranks settings, and --within picks a cache. Give one of them.")
    if flags.command == "export" and not (flags.format and flags.to):
        example = f"export PATH --format {flags.format or 'latex'} --to {flags.to or 'DIR'}"
        raise InputError(f"--format and --to go together, with export: {example}")
    if flags.columns and not flags.rows:
        raise InputError("--columns goes with --rows NAME.")
    if flags.command == "plot" and not (flags.x and flags.y and flags.to):
        raise InputError("plot needs its axes and a file: plot PATH --x NAME --y NAME --to figure.pdf")
    if len(flags.config) > 1:
        raise InputError("--config takes one file. To lay it over another, name that one by base_config in it.")
    if flags.command in (*SAVED_COMMANDS, *ANALYSES) and flags.config_name:
        raise InputError(f"{flags.command} reads the saved configs and no other. Type the keys to change.")
    if (flags.command or flags.config or flags.settings) and (flags.info or flags.cfg in ("hydra", "all")):
        raise InputError("Hydra's own views know nothing of saved runs, --config or --KEY VALUE. Use --cfg job.")
