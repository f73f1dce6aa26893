"""What `--dry-run` says of memory and disk, and the refusal of a sweep that cannot fit its disk."""

import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

import harness
from harness.errors import InputError
from harness.providers.local import forecast
from harness.runner import disk
from tests.driving import edit_journal, run_folder
from tests.models import CHAT_TEMPLATE, byte_tokenizer

SWEEP = ("cache=full,sink", "cache.budget=8", "model.kernels=torch", "sampling.max_new_tokens=2")


@pytest.fixture
def free_disk(monkeypatch):
    def leave(free, total=10**12, kind="ext4"):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, used=total - free, free=free))
        monkeypatch.setattr(disk.psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype=kind)])

    return leave


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("context", [lambda rng: rng.randbytes(8000).hex(), lambda _: "The grass is green. " * 800])
def test_a_sweep_that_fits_to_the_byte_runs_and_one_with_far_too_little_is_refused(run, tmp_path, free_disk, context):
    """The prompts overflow, so the answers are empty. One kind of text can hardly be compressed, and the other can."""
    rng = random.Random(0)
    records = [{"context": f"{number} {context(rng)}", "question": "Why?"} for number in range(12)]
    (tmp_path / "p.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    sweep = (f"prompts.path={tmp_path}/p.jsonl", "model.kernels=torch", "sampling.max_new_tokens=500")
    taken = bytes_in(run(*sweep).path)
    free_disk(taken)
    assert (run(*sweep).summary["status"] == "done").all()
    free_disk(taken // 8)
    with pytest.raises(InputError, match=r"needs at least .* has .* free\.\nFree some space"):
        run(*sweep, f"out={tmp_path}/new/out")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("more", [(), ("hydra/launcher=joblib",), ("--dry-run",)])
def test_a_refusal_comes_before_any_load_or_file(cli, loads, tmp_path, free_disk, more):
    free_disk(1000)
    status, _, printed = cli("-m", *SWEEP, *more)
    assert (status, "has 1 kB free" in " ".join(printed.split())) == (2, True)
    assert (loads, (tmp_path / "out").exists()) == ([], False)


@pytest.mark.usefixtures("no_table_files")
def test_only_the_turns_that_are_left_count_and_only_a_disk_that_tells_refuses(run, free_disk, capsys):
    results = run(*SWEEP, "prompts.limit=3")
    free_disk(0)
    harness.resume(results.path)  # nothing is left
    edit_journal(run_folder(results), list.pop)
    with pytest.raises(InputError, match="at least 1 kB of disk"):
        harness.resume(results.path)
    for usage, warns in (({"free": 2000}, True), ({"free": 0, "kind": "zfs"}, True), ({"free": 0, "total": 0}, False)):
        free_disk(**usage)
        capsys.readouterr()
        assert len(harness.resume(results.path).turns) == len(results.turns)
        assert ("may take up to" in capsys.readouterr().err) == warns
        edit_journal(run_folder(results), list.pop)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Llama 3 8B with no weights, and 70 contexts of 16,000 tokens."""
    home = tmp_path_factory.mktemp("study")
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
    LlamaConfig(**sizes, max_position_embeddings=131_072).save_pretrained(home)
    byte_tokenizer(CHAT_TEMPLATE).save_pretrained(home)
    context = " the" * 16_000
    assert len(byte_tokenizer().encode(context, verbose=False)) == 16_001
    (home / "p.jsonl").write_text(70 * (json.dumps({"context": context, "question": "Why?"}) + "\n"))
    return f"model.name={home}", f"prompts.path={home}/p.jsonl", "model.dtype=bfloat16", "sampling.max_new_tokens=12"


def planned(cli, *arguments):
    """Each run's batch size and megabytes, and all that was printed."""
    status, printed, _ = cli("-m", *arguments, "--dry-run")
    assert status == 0
    rows = re.findall(r"^[0-9a-f]{12} .* (\S+) +([\d,]+)$", printed, re.MULTILINE)
    return [(batch, int(size.replace(",", ""))) for batch, size in rows], " ".join(printed.split())


def test_an_8b_model_s_runs_each_get_the_batch_that_they_can_hold(cli, study, monkeypatch):
    monkeypatch.setattr(forecast, "free_bytes", lambda device: 116_060_000_000)  # a CPU uses half of the 100 GB left
    rows, printed = planned(cli, *study, "cache=full,sink", "cache.budget=1024")
    whole = 16_000 * 2 * 32 * 8 * 128 * 2 / 1e6
    (full, full_mb), (sink, sink_mb) = rows
    assert ("Weights: 16.1 GB" in printed, sink, "Warning" in printed) == (True, "64", False)
    assert whole < full_mb < 1.3 * whole
    assert 0.7 * 50_000 < int(full) * whole < 50_000
    assert whole / 16 < sink_mb < whole / 5

    # Twelve rows share each prefill, and keep a tenth of it.
    shared = ("cache=knorm,keydiff,snapkv", "cache.ratio=0.9,0.92,0.94,0.96", "cache.schedule=before_question")
    assert {batch for batch, _ in planned(cli, *study, *shared)[0]} == {"64"}


@pytest.mark.parametrize(
    ("free_gb", "more", "said"),
    [
        (17, "cache=full,sink", "even one conversation of full may not fit"),
        (24, "runner.batch_size=8", "Lower runner.batch_size"),
        (12, "cache=full", "these weights do not fit"),
        (12, "hydra/launcher=submitit_slurm", "device is unknown here"),
    ],
)
def test_a_dry_run_says_what_cannot_fit(cli, study, monkeypatch, free_gb, more, said):
    monkeypatch.setattr(forecast, "free_bytes", lambda device: free_gb * 10**9)
    _, printed = planned(cli, *study, *more.split())
    assert (said in printed, printed.count("Warning")) == (True, "slurm" not in more)


@pytest.mark.parametrize(("memory", "warns"), [("400GB", True), ("1GB", False)])
def test_a_dry_run_explains_the_largest_batch_and_checks_its_memory(cli, tiny_folder, monkeypatch, memory, warns):
    monkeypatch.setattr(forecast, "free_bytes", lambda device: 19 * 10**9)
    timed = ("task=speed", "task.lengths=[16]", "runner.batch_size=max", f"runner.max_cache_memory={memory}")
    printed = " ".join(cli(f"model.name={tiny_folder}", *timed, "--dry-run")[1].split())
    assert "the batch size is ?, since" in printed
    assert ("Warning: runner.max_cache_memory is 400" in printed) == warns
