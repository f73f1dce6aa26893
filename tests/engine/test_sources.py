"""What opening a model costs: hashing its folder, and asking the hub."""

import os
import shutil

import pytest
from huggingface_hub import constants

from harness.engine.models import sources as fingerprint
from harness.engine.models.checkpoint import open_checkpoint
from harness.settings import ModelSettings


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Hashes a folder as a new process would, and gives the hash and the number of files that it read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "model.safetensors").write_bytes(bytes(2**20))
    reads, read = [], fingerprint._read_sha256
    monkeypatch.setattr(fingerprint, "_read_sha256", lambda path: reads.append(path) or read(path))

    def hashed(settled=True):
        monkeypatch.setattr(fingerprint, "_SETTLED_AFTER_S", -1 if settled else 3600)
        fingerprint._file_sha256.cache_clear()
        reads.clear()
        return fingerprint.folder_sha256(tmp_path), len(reads)

    return hashed


def test_weights_are_read_once_until_they_change(new_process, tmp_path):
    first, _ = new_process(settled=False)
    assert [new_process(), new_process()] == [(first, 1), (first, 0)]
    weights = tmp_path / "model.safetensors"
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"x" * 2**20)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed, reads = new_process()
    assert (changed != first, reads) == (True, 1)


def test_a_damaged_or_unusable_cache_of_hashes_costs_only_time(new_process, tmp_path):
    first = new_process()
    for entry in (tmp_path / "cache" / "harness" / "hashes").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert new_process() == first
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert new_process() == first


@pytest.mark.parametrize("status", [429, 503])
def test_a_downloaded_model_does_not_wait_for_a_busy_hub(downloaded_commit, serve_hub, status):
    asked = []

    def answer(path):
        asked.append(path)
        return (200 if path == "/" else status), {}

    serve_hub(answer)
    assert open_checkpoint(ModelSettings(name="owner/model")).settings.revision == downloaded_commit
    assert {path for path in asked if "owner" in path} == {"/owner/model/resolve/main/config.json"}
    assert not constants.HF_HUB_OFFLINE
