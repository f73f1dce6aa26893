import gc
import itertools
from pathlib import Path

import pytest
from hypothesis import settings

import harness
from tests.models import save

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Every run collects garbage before it measures, and would otherwise walk all of torch and transformers each time.
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("../shared, with the reference losses and public prompt sets, is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def run(tiny_folder, tmp_path):
    """harness.run into a new folder, on the tiny model and the CPU unless the overrides say otherwise."""
    numbers = itertools.count()

    def run(*overrides):
        out = tmp_path / f"out{next(numbers)}"
        return harness.run([f"model.name={tiny_folder}", "model.device=cpu", f"out={out}", *overrides])

    return run
