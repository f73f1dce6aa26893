from pathlib import Path

import numpy as np
import pytest

from harness import InputError
from harness.commands.judging.settings import read_command
from tests.config.test_sweep import CATALOGUE
from tests.internals import Arguments

SERVED = ("judge.name=small", "judge.url=http://127.0.0.1:8000/v1")


def settings_of(*overrides, **arguments):
    return read_command(Arguments([*SERVED, *overrides], catalogue=CATALOGUE, **arguments)).settings


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-2", -2),
        ("true", True),
        ("null", None),
        ("no", "no"),
        ("010", "010"),
        ("2020-01-02", "2020-01-02"),
        ('"7"', "7"),
        ("---", "---"),
        ("Rating: 1 #2", "Rating: 1 #2"),
        ('["a, b",3]', ["a, b", 3]),
        ("{thinking: off, budget: 8}", {"thinking": "off", "budget": 8}),
    ],
)
def test_a_request_s_field_is_sent_as_it_was_typed(text, value):
    assert settings_of(f"judge.fields.extra={text}").fields == {"extra": value}
    assert settings_of(flags=[("judge.fields.extra", text)]).fields == {"extra": value}


def test_a_list_that_never_closes_is_refused():
    with pytest.raises(InputError, match=r"judge\.scale=\[1,5 cannot be read"):
        settings_of("judge.scale=[1,5")


def test_python_may_give_paths_tuples_and_numpy_values():
    keys = {"rubric": Path("mine.txt"), "scale": np.array([1, 5]), "retries": np.int64(2), "fields": {"stop": ("a",)}}
    settings = settings_of(values={"judge": keys})
    assert (settings.rubric, settings.scale, settings.retries) == ("mine.txt", (1, 5), 2)
    assert settings.fields == {"stop": ["a"]}
