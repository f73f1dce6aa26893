"""The command line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import yaml

from harness.config import hydra_bridge
from harness.config.keys import applicable
from harness.config.sweep import Sweep, compose_sweep
from harness.errors import InputError, suggest
from harness.terminal.text import printable

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # answers hold characters that an older locale lacks
    try:
        return _main(list(sys.argv[1:] if arguments is None else arguments))
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output on exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED


def _main(arguments: list[str]) -> int:
    flags = _parse(arguments)
    if flags.help or flags.hydra_help or flags.info or flags.shell_completion or flags.cfg in ("hydra", "all"):
        hydra_bridge.let_hydra_answer(arguments)
        return DONE

    catalogue = hydra_bridge.Catalogue(flags.config_dir, flags.config_path, flags.config_name)
    sweep = compose_sweep(flags.overrides, catalogue, flags.multirun)
    if flags.cfg:
        _print_settings(sweep, flags.package)
        return DONE

    # Imported here, so that the checks above do not wait for pandas.
    from harness.api import run_sweep
    from harness.terminal.summary import print_results

    results = run_sweep(sweep)
    print_results(results, with_answers=not all(cell.runner.stream for cell in sweep.cells))
    return DONE if (results.summary["status"] == "done").all() else FAILED


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = hydra_bridge.argument_parser()
    parser.allow_abbrev = False
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = [word for word in parser.format_usage().replace("[", " ").replace("]", " ").split() if "--" in word]
        hint = f"Write {flag.lstrip('-')}=VALUE." if "." in flag else suggest(flag, known)
        raise InputError(f"There is no flag {flag}. {hint}")
    if flags.experimental_rerun:
        raise InputError("--experimental-rerun reads Hydra's pickles, which the harness does not write.")
    if (flags.package or flags.resolve) and not (flags.cfg or flags.help):
        raise InputError("--package and --resolve go with --cfg job.")
    return flags


def _print_settings(sweep: Sweep, package: str | None) -> None:
    trees = [applicable(cell.as_tree()) for cell in sweep.cells]
    for part in package.split(".") if package else ():
        if not all(isinstance(tree, dict) and part in tree for tree in trees):
            raise InputError(f"--package {package} is not in the config.")
        trees = [tree[part] for tree in trees]
    print(yaml.safe_dump_all(trees, sort_keys=False, allow_unicode=True), end="")
