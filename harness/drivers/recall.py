"""Drives `task=recall`: can the model still complete a sentence that it read so many tokens ago?"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from harness.drivers.generate import GenerateDriver
from harness.errors import InputError
from harness.models.checkpoint import Checkpoint
from harness.records import Message, Prompt
from harness.settings import ResolvedSettings, SamplingSettings
from harness.templates.encoding import Encoder
from harness.templates.template import Template

# A space, four digits, and one more token to show that the number ends there.
_GREEDY = SamplingSettings(max_new_tokens=6)


class RecallDriver(GenerateDriver):
    """Each trial is a conversation of its own, so that trials are independent."""

    def __init__(
        self, settings: ResolvedSettings, checkpoint: Checkpoint, prompts: Sequence[Prompt], template: Template
    ) -> None:
        encoder = Encoder(checkpoint.tokenizer)
        trials = [_cut_to_distance(prompt, encoder) for prompt in prompts]
        super().__init__(settings.model_copy(update={"sampling": _GREEDY}), checkpoint, trials, template)


def _cut_to_distance(prompt: Prompt, encoder: Encoder) -> Prompt:
    """Keeps as much filler as leaves at most `distance` tokens from the start of the fact's sentence to the answer."""
    (message,) = prompt.turns
    distance = prompt.meta["distance"]
    fact = f" {message.input} {prompt.meta['code']}."
    opening, _, filler = message.text.partition(fact)
    words = filler.split()

    def after_opening(count: int) -> str:
        kept = " ".join(words[:count]).removesuffix(".")
        return f"{fact} {kept}. {message.input}" if kept else f"{fact} {message.input}"

    def tokens(count: int) -> int:
        return len(encoder.continuation(after_opening(count)))

    if tokens(0) > distance:
        raise InputError(f"task.distances has {distance}, and the fact and its question alone take {tokens(0)} tokens.")
    count = bisect_right(range(len(words) + 1), distance, key=tokens) - 1
    text = opening + after_opening(count)
    return replace(prompt, turns=(Message(text, context_end=len(text) - len(f" {message.input}")),))
