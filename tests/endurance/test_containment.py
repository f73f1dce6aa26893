"""What a run may touch, save and print."""

import os
import re

import pytest

import harness
from harness import InputError
from harness.config import hydra_bridge
from tests.driving import run_folder, write_prompts
from tests.internals import KNOWN_KEYS, Arguments, GenerateDriver, claim_folder, compose_sweep

QUICK = ("prompts.limit=1", "sampling.max_new_tokens=2")
SECRET = "hf_notARealTokenButAsLongAsOne0123456789"
# They set the title and the clipboard, clear the screen, and write over the line.
CONTROLS = "\x1b]0;t\x07\x1b]52;c;aGk=\x07\x1b[2J\x9b2J\x08\x7f"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"precious {name}")
    return files_in(folder)


@pytest.mark.parametrize(
    "name",
    ["summary.csv", "runs/board/events", "figures/by_turn.png", "verification.json", "prompts", "kept", "report.html"],
)
def test_a_folder_whose_files_would_be_overwritten_is_refused(run, tmp_path, name):
    before = put(tmp_path / "theirs", name)
    with pytest.raises(InputError, match="would be overwritten"):
        run(f"out={tmp_path / 'theirs'}")
    assert files_in(tmp_path / "theirs") == before


@pytest.mark.usefixtures("unrendered_charts")
def test_every_name_that_a_sweep_writes_is_guarded_and_other_files_stay(run, tmp_path):
    out = tmp_path / "theirs"
    before = put(out, "notes.md", "config.yaml", "figures/mine.png", "prompts/mine.jsonl", "launcher/go.sh")
    (out / ".summary.csv.partial").symlink_to(out / "notes.md")
    run(*QUICK, "cache=full,sink", "cache.budget=8", "runner.compare=true", "runner.report=true", f"out={out}")
    written = [path.relative_to(out) for path in files_in(out).keys() - before.keys()]
    assert len(written) > 20
    unguarded = ("prompts", "kept", ".harness.lock")  # the files of the first two are named after their hashes
    for number, name in enumerate(name for name in written if name.parts[0] not in unguarded):
        if name.name != "journal.jsonl":  # which marks a folder as a sweep's
            put(tmp_path / str(number), name)
            with pytest.raises(InputError, match="would be overwritten"):
                claim_folder(str(tmp_path / str(number)))
    run(*QUICK, f"out={out}")  # it takes the report away
    assert files_in(out).items() >= before.items()


def test_no_value_leads_a_write_out_of_the_folder(run, tmp_path, monkeypatch):
    home = tmp_path / "a" / "b" / "c"
    home.mkdir(parents=True)
    monkeypatch.chdir(home)
    accepted = 0
    for value in ("../../../../x", f"{tmp_path}/x"):
        prompts = write_prompts(tmp_path / "p.jsonl", {"id": value, "category": value, value: value, "turns": ["Hi"]})
        base = [*QUICK, f"prompts.path={prompts}", "out=out"]
        typed = []
        for key in sorted(KNOWN_KEYS - {"out"}):
            try:
                run(*base, f"{key}='{value}'", "prompts.limit=1")
                typed.append(f"{key}='{value}'")
            except InputError:
                pass
        accepted += len(typed)
        with pytest.raises(InputError):
            run(*base, f"metrics.{value}=examples.my_metrics.words")
    for kind in ("fastchat", "markdown"):
        harness.export("out", format=kind, to="out/export")
    assert accepted >= 6
    assert {path for path in files_in(tmp_path) if home / "out" not in path.parents} == {tmp_path / "p.jsonl"}


@pytest.mark.parametrize(
    "overrides",
    [
        "hydra.run.dir=..",
        "hydra.sweep.dir=..",
        "hydra.job.chdir=true",
        "hydra.job_logging.handlers.file.filename=../x",
        "hydra/launcher=submitit_local hydra.launcher.submitit_folder=..",
        "hydra/launcher=submitit_local out=a%j",
        "hydra/launcher=submitit_slurm +hydra.launcher.additional_parameters.output=../x",
        "hydra/launcher=joblib hydra.launcher.temp_folder=..",
    ],
)
def test_hydra_s_own_folders_are_refused(overrides):
    with pytest.raises(InputError, match=r"out=DIR|an out without"):
        compose_sweep(Arguments(overrides.split()))


def test_a_saved_run_cannot_name_files_elsewhere(run, tmp_path):
    results = run(*QUICK)
    manifest = run_folder(results) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"run_id": "', '"run_id": "/../../'))
    with pytest.raises(InputError, match="its run_id is not valid"):
        harness.export(results.path, format="fastchat", to=tmp_path / "answers")


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.revision=${oc.env:HF_TOKEN}"],
        [f"template.kwargs.key={SECRET}"],
        ["metrics.judge={_target_:examples.my_metrics.Mentions,word:${oc.env:HF_TOKEN}}"],
        ["hydra/launcher=submitit_slurm", f"hydra.launcher.setup=['export HF_TOKEN={SECRET}']"],
        ["prompts=mt_bench", "prompts.url='http://me:word@127.0.0.1:9/q.jsonl'"],
    ],
)
def test_a_setting_that_holds_a_secret_is_refused_without_repeating_it(overrides, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    with pytest.raises(InputError, match="would be saved with the results") as refusal:
        compose_sweep(Arguments(overrides))
    assert SECRET not in str(refusal.value)


def test_no_saved_file_holds_the_environment(run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("UNREMARKABLE", "a value under an innocent name")
    out = run(*QUICK).path

    def refused(self, index, hooks):
        raise OSError(f"401 for Bearer {os.environ['HF_TOKEN']} through http://me:hunter2@127.0.0.1:9")

    monkeypatch.setattr(GenerateDriver, "converse", refused)
    error = run(*QUICK, "cache=sink", f"out={out}").summary["error"][1]
    assert error == "OSError: 401 for Bearer [HF_TOKEN] through http://[login]@127.0.0.1:9"
    with pytest.raises(InputError, match="HF_TOKEN"):
        harness.report(out, metrics={"judge": {"_target_": "examples.my_metrics.Mentions", "word": SECRET}})
    assert not re.search(f"{SECRET}|innocent|hunter2".encode(), b"".join(files_in(out).values()))


def test_a_launcher_is_not_given_a_search_s_password(tmp_path):
    storage = "hydra.sweeper.storage='postgresql://me:hunter2@127.0.0.1:9/studies'"
    search = ["hydra/sweeper=optuna", storage, "objective=mean_nll", "seed=0,1", "hydra/launcher=submitit_local"]
    assert hydra_bridge.launch(compose_sweep(Arguments(search)).plugins.config, abs, 1, str(tmp_path)) == [0]
    assert any(path.suffix == ".pkl" for path in files_in(tmp_path))
    assert b"hunter2" not in b"".join(files_in(tmp_path).values())


@pytest.mark.parametrize(
    "source",
    [
        "{{ cycler.__init__.__globals__.os.environ }}",
        "{{ raise_exception.__globals__['__builtins__'].open('x', 'w') }}",
        "{{ (messages | attr('__class__')).__base__.__subclasses__() }}",
        "{{ '{0.__class__.__base__}'.format(messages).missing.upper() }}",
        "{{ messages.clear() }}",
        "{% include 'p.jinja' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(run, tmp_path, source):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}" + source)
    with pytest.raises(InputError, match=r"t\.jinja failed: .*(unsafe|no loader|Range too big)"):
        run(*QUICK, "template=jinja", f"template.path={tmp_path / 't.jinja'}")


def test_control_characters_reach_no_command_s_output(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.engine.detokenizer.Detokenizer._decode", lambda self, ids: CONTROLS * len(ids))
    monkeypatch.setattr("harness.commands.chat.terminal.piped_lines", lambda: iter([CONTROLS]))
    monkeypatch.setattr("harness.commands.chat.terminal.piped_lines", lambda: iter([CONTROLS, "/show"]))
    record = {"id": CONTROLS, "category": CONTROLS, "turns": [f"Hi\r{CONTROLS}"], "reference": CONTROLS}
    prompts, out = write_prompts(tmp_path / "p.jsonl", record), tmp_path / "out"
    own = ("sampling.max_new_tokens=2", "--template.system", CONTROLS)
    sweep = ("-m", "cache=full,sink", "cache.budget=8", f"prompts.path={prompts}", *own, "--cache.name", CONTROLS)
    for command in (
        (*sweep, "--dry-run"),
        (*sweep, "--cfg", "job"),
        (*sweep, "--verbose", "runner.stream=true"),
        sweep,
        ("rerun", out, "--verify", f"out={tmp_path / 'again'}", "template.system=other"),
        ("compare", out, "--metric", "length"),
        ("compare", out, "--baseline", "cache=h2o"),
        ("chat", *own),
        ("chat", "--json", *own),
        ("templates", "auto", *own[1:]),
    ):
        _, *streams = cli(*command)
        assert re.search(r"\\(x1b|e|u001b)", "".join(streams)), command
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "".join(streams)), command
