"""What holds for all charts: which leads, how a run looks, and that each can be read and printed."""

import pytest

from tests.internals import charts_of

QUICK = ("prompts.limit=2", "sampling.max_new_tokens=3")
CACHES = ("cache=full,sink", "cache.budget=16")
SPEED = ("task=speed", "task.lengths=[16,32]", "task.repeats=1", "sampling.max_new_tokens=3")


@pytest.mark.parametrize(
    ("sweep", "lead"),
    [
        (("task=recall", "task.distances=[64]", "task.trials=1", *CACHES, "cache.budget=8,16"), "recall_by_distance"),
        ((*SPEED, *CACHES), "speed_by_context"),
        (("task=score", "prompts.limit=1", *CACHES, "runner.compare=true"), "loss_along_stream"),
        (("prompts=sums", *QUICK, "sampling.temperature=0.5,1"), "metric_by_key"),
        ((*QUICK, *CACHES, "runner.compare=true"), "quality_against_memory"),
    ],
)
def test_the_chart_that_answers_the_sweep_s_question_is_first(run, sweep, lead):
    assert charts_of(run(*sweep))[0].name == lead
