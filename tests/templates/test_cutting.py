"""`runner.on_overflow=cut_middle`."""

import pytest

from harness.prompts.templates.conversation import Conversation, cut_middle
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.template import PLAIN_TEMPLATES
from harness.records import Message
from harness.settings import TemplateSettings
from tests.driving import chat_ids, journal, write_prompts
from tests.models import byte_tokenizer, sentencepiece_tokenizer

pytestmark = pytest.mark.usefixtures("no_table_files")

CUT = ("runner.on_overflow=cut_middle", "sampling.max_new_tokens=4")
LONG = " ".join(f"line {number} is here" for number in range(300))


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("context", [LONG, "一二三四五六七八九十" * 40], ids=["english", "chinese"])
@pytest.mark.parametrize("longest", [120, 121, 122, 333])
def test_the_first_and_last_tokens_stay_and_the_question_is_still_found(tokenizer, context, longest):
    encoder = Encoder(tokenizer())
    conversation = Conversation(PLAIN_TEMPLATES["user_assistant"], TemplateSettings(), encoder)
    whole = Message(f"{context}\nwhy?", None, "so", len(context), is_split=True)
    message, cut = cut_middle(whole, conversation, encoder, longest)
    ids = tokenizer().encode(whole.text, add_special_tokens=False)
    kept = len(ids) - cut
    halves = range(kept // 2 - 1, kept // 2 + 3) if context != LONG else [kept // 2]  # a character is three tokens
    assert message.text in [tokenizer().decode(ids[:half]) + tokenizer().decode(ids[half - kept :]) for half in halves]
    assert set(message.text) <= set(whole.text)
    assert message.text[message.context_end :] == "\nwhy?"
    assert longest - 12 < len(conversation.ask(message).ids) <= longest


def test_only_what_is_too_long_is_cut_and_every_cache_sees_the_same(run, tmp_path):
    path = write_prompts(tmp_path / "set.jsonl", ["Short?"], [LONG])
    results = run(f"prompts.path={path}", *CUT, "cache=full,sink", "runner.compare=false")
    short, long = journal(results)
    assert (short["context"], short["cut_tokens"]) == (chat_ids(byte_tokenizer(), "Short?"), 0)
    assert (len(long["context"]) in (1019, 1020), long["finish_reason"]) == (True, "length")
    assert journal(results, 1)[1]["context"] == long["context"]
    assert list(results.turns["cut_tokens"] > 0) == list(results.turns["prompt"] == LONG)


def test_cut_to_counts_the_earlier_turns_and_is_part_of_a_run_s_id(run, tmp_path):
    path = write_prompts(tmp_path / "set.jsonl", ["Short?", LONG])
    results = run(f"prompts.path={path}", *CUT, "runner.cut_to=100,200")
    for number, longest in enumerate((100, 200)):
        assert longest - 4 < len(journal(results, number)[1]["context"]) <= longest


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*CUT, "runner.cut_to=5"), "must cut a prompt to 5 tokens, which leaves nothing"),
        ((*CUT, "sampling.max_new_tokens=2000"), "Lower sampling.max_new_tokens"),
        (("runner.cut_to=500",), "goes with runner.on_overflow=cut_middle"),
        (("prompts=longbench", "runner.on_overflow=continue", "runner.cut_to=500"), "goes with runner.on_overflow"),
        (("runner.on_overflow=cut_middle", "task=recall"), "cuts messages"),
    ],
)
def test_a_cut_that_cannot_hold_is_refused(cli, overrides, message):
    status, _, printed = cli(*overrides)
    assert (status != 0, message in " ".join(printed.split())) == (True, True)
