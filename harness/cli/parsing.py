"""Splits the arguments into a command, Hydra's flags, the harness's own, and settings."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from harness.config import hydra_bridge
from harness.errors import InputError, suggest
from harness.settings import applicability as keys

SAVED_COMMANDS = ("rerun", "resume")
ANALYSES = ("compare", "report", "export")
COMMANDS = (*SAVED_COMMANDS, *ANALYSES, "chat", "templates")
_SETTING = re.compile(
    r"--(\w+[./][^=]*|" + "|".join((*keys.GROUPS, "experiment", "seed", "out", "objective", "metrics")) + ")"
)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Besides Hydra's flags, the result has `command`, `path`, `names`, `settings` (--KEY VALUE) and those below."""
    parser = hydra_bridge.argument_parser()
    parser.allow_abbrev = False
    parser.error = _refuse  # type: ignore[method-assign]
    parser.add_argument("--config", action="append")
    parser.add_argument("--baseline", action="append", default=[])
    parser.add_argument("--scores", action="append", default=[])
    for option in ("--metric", "--format", "--to"):
        parser.add_argument(option)
    for switch in ("--version", "--ascending", "--dry-run", "--verify", "--trust-code", "--json", "--verbose"):
        parser.add_argument(switch, action="store_true")
    known = re.findall(r"(?<=\[)--?[\w-]+", parser.format_usage())

    settings, rest = _take_settings(arguments, known)
    flags, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        flag = unknown[0].partition("=")[0]
        leaves = {f"--{key.rpartition('.')[2]}": f"--{key}" for key in sorted(keys.KNOWN)}
        hint = f"Did you mean {leaves[flag]}?" if flag in leaves else suggest(flag, (k for k in known if "--" in k))
        raise InputError(f"There is no flag {flag}. {hint}")
    flags.overrides += [f"{key}={text}" for key, text in settings if key.startswith("hydra")]
    flags.settings = [(key, text) for key, text in settings if not key.startswith("hydra")]
    flags.settings += [("runner.verbose", "true")] * flags.verbose
    _take_command(flags)
    _require_consistent(flags)
    return flags


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message.removeprefix('argument ')}.")


def _take_settings(arguments: Sequence[str], known: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Done by hand, because a value may begin with a dash."""
    settings, rest, words = [], [], iter(arguments)
    for word in words:
        name, equals, text = word.partition("=")
        if not _SETTING.fullmatch(name):
            rest.append(word)
            continue
        value = text if equals else next(words, None)
        if value is None or (not equals and (value in known or _SETTING.fullmatch(value))):
            raise InputError(f"{name} needs a value after it.")
        settings.append((name.removeprefix("--"), value))
    return settings, rest


def _take_command(flags: argparse.Namespace) -> None:
    flags.command, flags.path, flags.names = None, None, []
    first = flags.overrides[0] if flags.overrides else "="
    if first in COMMANDS:
        flags.command = flags.overrides.pop(0)
    if first == "templates":
        flags.names = [word for word in flags.overrides if "=" not in word]
        flags.overrides = [word for word in flags.overrides if "=" in word]
    elif first in ANALYSES:
        flags.names = [word for word in flags.overrides if "=" not in word or Path(word).is_dir()]
        flags.overrides = [word for word in flags.overrides if word not in flags.names]
        if not flags.names and not flags.help:
            raise InputError(f"{first} needs the folder of a saved sweep or run: {first} PATH ...")
    elif first in SAVED_COMMANDS:
        if not flags.overrides and not flags.help:
            raise InputError(f"{first} needs the folder of a saved sweep or run: {first} PATH")
        flags.path = flags.overrides.pop(0) if flags.overrides else None
    elif re.fullmatch(r"[a-z]+", first) and first not in (*COMMANDS, *keys.GROUPS, *keys.KNOWN, "experiment"):
        raise InputError(f"There is no command {first}. {suggest(first, COMMANDS)}")


def _require_consistent(flags: argparse.Namespace) -> None:
    if flags.experimental_rerun:
        raise InputError(
            "--experimental-rerun reads Hydra's pickles, which the harness does not write. Use rerun PATH."
        )
    if (flags.package or flags.resolve) and not (flags.cfg or flags.help):
        raise InputError("--package and --resolve go with --cfg job.")
    if flags.verify and flags.command != "rerun":
        raise InputError("--verify goes with rerun, on the folder that holds the saved tokens: rerun PATH --verify")
    if flags.baseline and flags.command != "compare":
        raise InputError("--baseline goes with compare: compare PATH --baseline KEY=VALUE")
    if flags.metric is not None and flags.command not in ANALYSES:
        raise InputError("--metric goes with compare, report or export: compare PATH --metric NAME")
    if flags.ascending and not flags.metric:
        raise InputError("--ascending goes with --metric NAME.")
    if flags.scores and flags.command != "report":
        raise InputError("--scores goes with report: report PATH --scores FILE")
    if not (flags.format and flags.to) if flags.command == "export" and not flags.help else flags.format or flags.to:
        example = f"export PATH --format {flags.format or 'latex'} --to {flags.to or 'DIR'}"
        raise InputError(f"--format and --to go together, with export: {example}")
    if flags.json and flags.command != "chat":
        raise InputError("--json goes with chat: chat --json")
    if flags.command not in (None, *SAVED_COMMANDS) and (flags.dry_run or flags.cfg or flags.multirun):
        raise InputError(f"--dry-run, --cfg and -m go with runs, and {flags.command} makes none.")
    if flags.config and len(flags.config) > 1:
        raise InputError("--config takes one file. To lay it over another, name that one by base_config in it.")
    if flags.command in (*SAVED_COMMANDS, *ANALYSES) and (flags.config or flags.config_name):
        raise InputError(f"{flags.command} reads the saved configs and no other. Type the keys to change.")
    if (flags.command or flags.config or flags.settings) and (flags.info or flags.cfg in ("hydra", "all")):
        raise InputError("Hydra's own views know nothing of saved runs, --config or --KEY VALUE. Use --cfg job.")
