"""The short cuts for a long history must give the tokens of rendering all of it."""

from dataclasses import replace

import pytest

from harness.records import Message
from harness.settings import TemplateSettings
from harness.templates.conversation import Conversation
from harness.templates.encoding import Encoder
from harness.templates.fastchat import NAMES, fastchat_template
from harness.templates.jinja import jinja_template
from harness.templates.plain import PLAIN_TEMPLATES
from tests.models import CHAT_TEMPLATE, byte_tokenizer

TOKENIZER = byte_tokenizer()
ENCODER = Encoder(TOKENIZER)
SETTINGS = TemplateSettings(kind="tokenizer", system="Be brief.")


def each(body, before="", over="messages"):
    return before + "{% for m in " + over + " %}" + body + "<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


LOCAL = {
    "plain": CHAT_TEMPLATE,
    "parity": each("{{ loop.index0 % 2 }}{% if loop.index0 == 0 %}!{% endif %}"),
    "system apart": each("", "{{ messages[0].content }}{% set rest = messages[1:] %}", over="rest"),
    "neighbours": each("{% if not loop.first %}{{ messages[loop.index0 - 1].role }}{% endif %}"),
    "rewrites": each("{% if loop.last %}Now: {% endif %}"),
    "inner loop": each("{% for word in m.role.split('s') %}{{ loop.index }}{% endfor %}"),
    "repeats its opening": each("", "{{ messages[1].content * 9 }}"),
}
NOT_LOCAL = {
    "numbers": each("{{ loop.index if m.role == 'user' }}"),
    "one late turn": each("{% if loop.index0 == 25 %}!{% endif %}"),
    "every third": each("{{ loop.index0 % 3 }}"),
    "cycles": each("{{ loop.cycle('a', 'b', 'c') }}"),
    "counts": each("{% set n.n = n.n + 1 %}{{ n.n if m.role == 'user' }}", "{% set n = namespace(n=0) %}"),
    "length": each("{% if messages | length == 26 %}{{ '!' * 99 }}{% endif %}"),
    "length of an alias": each("{{ c | length }}", "{% set b = messages %}{% set c = b[1:] %}"),
    "length of a choice": each("{{ b | length }}", "{% set b = messages if true else [] %}"),
    "loop in an alias": each("{% set at = loop %}{{ at.index }}"),
    "index in an inner loop's range": each("{% for _ in range(loop.index) %}.{% endfor %}"),
    "a middle turn": each("{{ messages[11].content if messages[11] else '' }}"),
    "only the last turns": each("", over="messages[-21:]"),
    "filtered": each("{{ loop.index0 % 2 }}", over="messages if '5' not in m.content"),
    "twice": each("") + each(""),
}


def templates():
    found = {name: jinja_template(source, SETTINGS, TOKENIZER) for name, source in (LOCAL | NOT_LOCAL).items()}
    return found | PLAIN_TEMPLATES | {f"fastchat {name}": fastchat_template(name) for name in NAMES}


TEMPLATES = templates()


def turn(number):
    return Message("Why? " * (number * 7 % 5) + str(number), "Data" if number % 3 else None), f"So {number}."


def test_only_what_is_sure_to_be_local_counts_as_that():
    assert {name for name in LOCAL | NOT_LOCAL if TEMPLATES[name].is_local} == set(LOCAL)


@pytest.mark.parametrize("name", [name for name, template in TEMPLATES.items() if template.is_local])
def test_appending_gives_what_the_whole_history_gives(name):
    def talk(template):
        conversation = Conversation(template, SETTINGS, ENCODER)
        for message, answer in map(turn, range(14)):
            yield conversation.ask(message), conversation.rewrites_history
            conversation.record(answer, ENCODER.continuation(answer))

    assert list(talk(TEMPLATES[name])) == list(talk(replace(TEMPLATES[name], is_local=False)))


@pytest.mark.parametrize("name", ["numbers", "one late turn", "counts", "fastchat chatglm2"])
def test_a_template_that_counts_turns_goes_on_counting(name):
    template, history = TEMPLATES[name], []
    conversation = Conversation(template, SETTINGS, ENCODER)
    for message, answer in map(turn, range(14)):
        context = conversation.ask(message)
        conversation.record(answer, ENCODER.continuation(answer))
        assert ENCODER.as_text(context.ids).endswith(template.render(SETTINGS.system, history, message))
        history.append((message, answer))


@pytest.mark.parametrize("name", ["plain", "repeats its opening", "length", "alpaca", "raw", "fastchat llama-2"])
def test_truncating_drops_the_fewest_turns_that_are_enough(name):
    template, history, message = TEMPLATES[name], list(map(turn, range(30))), Message("And?")
    contexts = [Conversation(template, SETTINGS, ENCODER, history[start:]).ask(message) for start in range(31)]
    for most in [0, *(len(context.ids) for context in contexts[::3])]:
        fewest = next((start for start, context in enumerate(contexts) if len(context.ids) <= most), 30)
        conversation = Conversation(template, SETTINGS, ENCODER, history)
        assert (conversation.ask(message, most), conversation.dropped_turns) == (contexts[fewest], fewest)


def test_truncating_renders_each_turn_only_a_few_times():
    rendered = []

    def counting(system, history, message):
        rendered.append(len(history))
        return TEMPLATES["plain"].render(system, history, message)

    template = replace(TEMPLATES["plain"], render=counting)
    conversation = Conversation(template, SETTINGS, ENCODER, list(map(turn, range(1000))))
    assert len(conversation.ask(Message("And?"), 1000).ids) <= 1000
    assert sum(rendered) < 6 * 1000
