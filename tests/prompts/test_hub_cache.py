"""A hub data set that `datasets` has cached is read with no network."""

import os

import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

from harness import InputError
from tests.internals import PromptSettings, read_source

datasets = pytest.importorskip("datasets")
NAME = "some/OurSums"
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Has the library prepare a copy as it does after a download, and cuts off the hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def unreachable(*_, **__):
        raise OfflineModeIsEnabled

    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", unreachable)

    class Builder(datasets.GeneratorBasedBuilder):
        def _info(self):
            return datasets.DatasetInfo()

        def _split_generators(self, dl_manager):
            return [datasets.SplitGenerator(name, {"split": name}) for name in ("train", "test")]

        def _generate_examples(self, split):
            yield datasets.builder.Key(0, 0), {"question": f"{self.config.name} {split} {self.hash[0]}"}

    def cache(subset, commit):
        builder = Builder(repo_id=NAME, dataset_name="OurSums", config_name=subset, hash=commit)
        builder.download_and_prepare()
        os.utime(builder.cache_dir, (0, ord(commit[0])))

    return cache


def read(**settings):
    source = read_source(PromptSettings(dataset=NAME, **settings), scoring=False)
    return source.prompts[0].turns[0].text, source.pinned["revision"], "cannot be reached" in source.notes[0]


def test_the_newest_copy_is_read_unless_a_commit_is_named(cache):
    cache("main", OLD)
    cache("main", NEW)
    assert read(subset="main") == read() == ("main test b", NEW, True)
    assert read(subset="main", revision=OLD, split="train") == ("main train a", OLD, False)
    cache("hard", OLD)
    with pytest.raises(InputError, match=r"hard and main.*prompts\.subset"):
        read()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subset": "main", "revision": NEW}, f"another commit than bbbbbbbb.*prompts.revision={OLD}"),
        ({"subset": "main", "revision": "v2"}, "cannot be reached to look up prompts.revision=v2"),
        ({"subset": "hard"}, "Couldn't find cache.*hard"),
    ],
)
def test_no_copy_stands_in_for_another(cache, settings, message):
    cache("main", OLD)
    with pytest.raises(InputError, match=message):
        read(**settings)
