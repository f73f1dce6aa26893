"""A conversation of three turns, for the strategies that compress each prompt."""

from harness.records import PromptSpan

PROMPTS = [range(30), range(41, 44), range(50, 70)]


def new_cache(backend, retention):
    store = backend.new_cache(retention)
    store.prompts = [PromptSpan(prompt.start, prompt.stop) for prompt in PROMPTS]
    return store
