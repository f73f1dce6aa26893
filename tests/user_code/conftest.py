import importlib
import shutil
import sys

import pytest

from harness.files import user_code as copies

MINE = """import helper
from transformers import LogitsProcessor

from harness.cache import Scored


class Mine(Scored):
    def score(self, held):
        return helper.SIGN * held.keys.norm(dim=-1)


class Favour(LogitsProcessor):
    def __call__(self, input_ids, scores):
        from pack.tokens import FAVOURED

        scores = scores.clone()
        scores[:, FAVOURED] += 100
        return scores
"""
FILES = {
    "mine.py": MINE,
    "helper.py": "SIGN = 1\n",
    "pack/__init__.py": "",
    "pack/tokens.py": "from .number import NUMBER as FAVOURED\n",
    "pack/number.py": "NUMBER = 40\n",
}


class Author:
    """A user's folder of modules, which is on the path."""

    def __init__(self, folder):
        self.folder = folder
        for path, text in (FILES | {"unused.py": ""}).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)

    def edit(self, path, old, new):
        text = (self.folder / path).read_text()
        assert old in text
        (self.folder / path).write_text(text.replace(old, new))
        self.restart()

    def leave(self):
        shutil.rmtree(self.folder)
        self.restart()

    def imported(self):
        tops = ("mine", "helper", "pack", "own_keys")
        return [name for name in sys.modules if name.partition(".")[0] in tops or name.startswith("_saved_")]

    def restart(self):
        """Forgets the modules, as a new process would."""
        for name in self.imported():
            del sys.modules[name]
        copies._copies.clear()
        for folder in list(self.folder.rglob("__pycache__")):  # Python misses an edit within the same second
            shutil.rmtree(folder)
        importlib.invalidate_caches()


@pytest.fixture
def author(tmp_path, monkeypatch):
    author = Author(tmp_path / "author")
    monkeypatch.syspath_prepend(author.folder)
    author.restart()  # another test may have imported a module of the same name
    yield author
    author.restart()
