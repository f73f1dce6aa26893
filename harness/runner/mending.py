"""Makes a folder's lost contexts again from its prompts. It needs no weights, and changes no saved turn."""

from collections import defaultdict
from functools import cache
from typing import Any

from harness.content import Content, Text, TokenIds, unread
from harness.records import TurnRecord
from harness.runner.driver import Driver
from harness.runner.plan import Plan
from harness.store.contexts import Contexts, is_whole
from harness.store.journal import read_journal, refers_to_contexts
from harness.store.layout import CONTEXTS
from harness.store.turn_lines import contents_of
from harness.wording import Note, counted


def mend_contexts(plan: Plan, note: Note) -> None:
    is_known_whole = cache(is_whole)
    mended = unmended = 0
    for run in plan.runs:
        saved = plan.saved.get(run.run_id)
        if saved is None or not refers_to_contexts(saved.path):
            continue
        contexts = Contexts(saved.path)
        by_conversation = defaultdict(list)
        for turn in run.driver.resumable(read_journal(saved.path).turns):
            by_conversation[turn.conversation].append(turn)
        for turns in by_conversation.values():
            for number, turn in enumerate(turns):
                lost = [content for content in contents_of(turn) if not is_known_whole(content.source)]
                # An earlier turn with the same context may have mended it.
                lost = [content for content in lost if not is_whole(content.source)]
                if lost:
                    restored = contexts.restore(lost, _contents_today(run.driver, turn, turns[:number]))
                    mended += restored
                    unmended += len(lost) - restored
    if mended:
        note(f"Made {counted(mended, 'missing or damaged file')} of the long prompts again.")
    if unmended:
        note(
            "Warning: some missing or damaged files of the long prompts cannot be made again, since a journal was "
            f"edited, or the template or tokenizer has changed. Restore {CONTEXTS}/ from a copy, or use `rerun`."
        )


def _contents_today(driver: Driver, turn: TurnRecord, earlier: list[TurnRecord]) -> list[Content[Any]]:
    text, stream = driver.asked_again(turn, earlier)
    prompt = next((prompt for prompt in driver.prompts if prompt.id == turn.prompt_id), None)
    fields = [value for value in unread(prompt.meta if prompt else {}).values() if isinstance(value, Content)]
    return [Text.of(text), TokenIds.of(stream[turn.kept_tokens : turn.context_tokens]), *fields]
