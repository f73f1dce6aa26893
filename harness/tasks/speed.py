"""`task=speed`: time and memory at given context lengths. A trial is one batch that prefills and then decodes."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from harness.records import Message, Prompt
from harness.schema import Key, Lengths, Positive
from harness.tasks.base import Task

# Keys of a trial's `meta`. The last is there only where the trial did not fit.
LENGTH = "length"
REPEAT = "repeat"
MISFIT = "misfit"
# What a trial may not fit in.
CONTEXT = "context"
MEMORY = "memory"


class Speed(Task):
    kind: str = "speed"
    lengths: Lengths = (256, 512, 1024, 2048, 4096)
    # Six are the fewest whose range is a 95% interval for their median.
    repeats: Annotated[Positive, Field(le=1000), Key(hint="sampling.samples repeats an answer")] = 6

    driver = "harness.providers.local.speed.SpeedDriver"
    unused_keys = ("template", "prompts", "runner.stream")
    why_unused = "task=speed feeds random tokens, and shows no text"
    writes_prompts = True
    measures_speed = True

    def prompts(self, seed: int) -> tuple[Prompt, ...]:
        """Lists the trials in the order in which they run. The driver draws their tokens."""
        return tuple(
            Prompt(f"{length}-{repeat}", (Message(f"{length} random tokens"),), meta={LENGTH: length, REPEAT: repeat})
            for repeat in range(self.repeats)
            for length in self.lengths
        )

    @model_validator(mode="after")
    def _lengths_differ(self) -> Self:
        if len(set(self.lengths)) < len(self.lengths):
            raise ValueError("task.lengths names a length twice; task.repeats repeats them")
        return self
