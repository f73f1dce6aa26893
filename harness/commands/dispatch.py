"""Does what the parsed arguments ask, and gives the exit status."""

import argparse
import re
import shlex
import sys
from functools import partial
from pathlib import Path

from harness.commands.parsing import ANALYSES, LOOKUPS, parse, subcommand_parsers
from harness.config import hydra_bridge
from harness.config.compose import Arguments, Sweep, compose_sweep
from harness.config.single_config import compose_chat
from harness.errors import InputError
from harness.files.yaml_text import as_yaml
from harness.settings.validation import applicable
from harness.store.manifest import installed_version

DONE = 0
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


def dispatch(words: list[str]) -> int:
    flags = parse(words)
    if flags.version:
        print("harness", installed_version("harness") or "(not installed)")
        return DONE
    if flags.help and flags.command:
        subcommand_parsers()[flags.command].print_help()
        return DONE
    if flags.help or flags.hydra_help:
        places = hydra_bridge.config_flags(flags.config_dir, flags.config_path, flags.config_name)
        hydra_bridge.let_hydra_answer(["--help" if flags.help else "--hydra-help", *places, *flags.overrides])
        return DONE
    if flags.info or flags.shell_completion or flags.cfg in ("hydra", "all"):
        hydra_bridge.let_hydra_answer(words)
        return DONE

    if flags.command == "chat":
        return _chat(flags)
    if flags.command == "judge":
        from harness.commands.analysis_cli import judge

        judge(flags, _arguments(flags))
        return DONE
    if flags.command in ANALYSES:
        from harness.commands.analysis_cli import analyse

        analyse(flags, _arguments(flags))
        return DONE
    if flags.command in LOOKUPS:
        from harness.commands.analysis_cli import look_up

        look_up(flags)
        return DONE
    if flags.command == "templates":
        from harness.commands.templates import show_templates

        return DONE if show_templates(flags.names, _arguments(flags)) else BAD_INPUT

    sweep = _compose(flags)
    if flags.cfg:
        _print_settings(sweep, flags.package)
        return DONE

    # Imported here, so that the checks above do not wait for pandas.
    from harness.commands.dry_run import print_plan
    from harness.commands.listing import save_finding
    from harness.commands.sweeps import Purpose, execute, preview
    from harness.commands.verification.verdicts import print_verification
    from harness.views.terminal.comparison import print_verdict
    from harness.views.terminal.summary import print_best, print_places, print_results

    if flags.dry_run:
        print_plan(preview(sweep), sweep)
        return DONE

    purpose: Purpose = "resume" if flags.command == "resume" else "run"
    if flags.verify:
        purpose = "verify"
    outcome = execute(sweep, partial(_command_again, words, sweep.out is not None), purpose)
    save_finding(outcome.results)
    if outcome.verification is not None:
        print_verification(outcome.verification)
    else:
        is_brief = outcome.results.is_comparison and not sweep.is_verbose
        print_runs = print_verdict if is_brief else print_results
        print_runs(outcome.results, with_answers=not all(cell.runner.stream for cell in sweep.cells))
        print_places(outcome.results)
        print_best(outcome.best_trials)
    return DONE if outcome.succeeded else FAILED


def _chat(flags: argparse.Namespace) -> int:
    from harness.views.terminal.progress import TerminalObserver

    config = compose_chat(_arguments(flags))
    observer = TerminalObserver()
    observer.say(f"Loading {config.settings.model.name}", "dim")
    # Imported after the quick checks, since torch takes seconds.
    from harness.commands.chat.session import Session
    from harness.commands.chat.setup import ChatSetup
    from harness.commands.chat.terminal import JsonChat, TerminalChat

    setup = ChatSetup.load(config, observer)
    if flags.json:
        JsonChat(setup).run()
    else:
        TerminalChat(Session(setup), observer).run()
    return DONE


def _arguments(flags: argparse.Namespace) -> Arguments:
    return Arguments(
        overrides=flags.overrides,
        flags=flags.settings,
        config=Path(flags.config[0]) if flags.config else None,
        multirun=flags.multirun,
        trust_code=flags.trust_code,
        catalogue=hydra_bridge.Catalogue(flags.config_dir, flags.config_path, flags.config_name),
    )


def _compose(flags: argparse.Namespace) -> Sweep:
    arguments = _arguments(flags)
    if flags.command is None:
        return compose_sweep(arguments)
    from harness.commands.sweeps import saved_sweep

    return saved_sweep(Path(flags.path), arguments, in_place=flags.command == "resume")


def _command_again(words: list[str], names_out: bool, out: Path) -> str:
    script = Path(sys.argv[0])
    program = ["python", str(script)] if script.suffix == ".py" else ["harness"]
    if names_out:
        return shlex.join([*program, *words])
    if re.fullmatch(r"[\w./-]+", str(out), re.ASCII) and "--out" not in words:
        return shlex.join([*program, *words, f"out={out}"])
    return shlex.join([*program, *words, "--out", str(out)])


def _print_settings(sweep: Sweep, package: str | None) -> None:
    trees = [applicable(cell.as_tree()) for cell in sweep.cells]
    for part in package.split(".") if package else ():
        if not all(isinstance(tree, dict) and part in tree for tree in trees):
            raise InputError(f"--package {package} is not in the config.")
        trees = [tree[part] for tree in trees]
    print("---\n".join(map(as_yaml, trees)), end="")
