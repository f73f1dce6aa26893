"""The short cuts for a long history must give the tokens of rendering all of it."""

from dataclasses import replace

import pytest

from harness.prompts.templates.conversation import Conversation
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.jinja import jinja_template
from harness.prompts.templates.selection import NAMES, fastchat_template
from harness.prompts.templates.template import PLAIN_TEMPLATES
from harness.records import Message
from harness.settings import TemplateSettings
from tests.models import CHAT_TEMPLATE, byte_tokenizer

TOKENIZER = byte_tokenizer()
ENCODER = Encoder(TOKENIZER)
SETTINGS = TemplateSettings(kind="tokenizer", system="Be brief.")


def each(body, before="", over="messages"):
    return before + "{% for m in " + over + " %}" + body + "<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


# These come to write a turn the same however many went before it.
LOCAL = {
    "plain": CHAT_TEMPLATE,
    "parity": each("{{ loop.index0 % 2 }}{% if loop.index0 == 0 %}!{% endif %}"),
    "system apart": each("", "{{ messages[0].content }}{% set rest = messages[1:] %}", over="rest"),
    "neighbours": each("{% if not loop.first %}{{ messages[loop.index0 - 1].role }}{% endif %}"),
    "rewrites": each("{% if loop.last %}Now: {% endif %}"),
    "inner loop": each("{% for word in m.role.split('s') %}{{ loop.index }}{% endfor %}"),
    "repeats its opening": each("", "{{ messages[1].content * 9 }}"),
    "finds the last question": each(
        "{{ 'Now: ' if loop.index0 >= last.at }}",
        "{% set last = namespace(at=messages | length) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set last.at = loop.index0 %}{% endif %}{% endfor %}",
    ),
    "a mode that one turn sets": each(
        "{% if m.content == 'So 9.' %}{% set mode.quiet = true %}{% endif %}{{ 'Hush: ' if mode.quiet }}",
        "{% set mode = namespace(quiet=false) %}",
    ),
    "refuses empty messages": each("{{ raise_exception('Empty.') if not m.content }}"),
    "one late turn": each("{% if loop.index0 == 25 %}!{% endif %}"),
    "length": each("{% if messages | length == 26 %}{{ '!' * 9 * 9 }}{% endif %}"),
    "a middle turn": each("{{ messages[11].content if messages[11] else '' }}"),
    "only the last turns": each("", over="messages[-21:]"),
    "looks back for a question": each(
        "{{ 'Now: ' if loop.index0 > last.at }}",
        "{% set last = namespace(open=true, at=messages | length - 1) %}{% for m in messages[::-1] %}"
        "{% if last.open and m.role == 'user' and not (m.content | trim).startswith('<tool>') %}"
        "{% set last.open = false %}{% set last.at = messages | length - 1 - loop.index0 %}{% endif %}{% endfor %}",
    ),
    "looks back for a role": each(
        "{% set before = namespace(role=none, found=false) %}{% for at in range(loop.index0 - 1, -1, -1) %}"
        "{% if not before.found and messages[at]['role'] != 'tool' %}"
        "{% set before.role = messages[at].role %}{% set before.found = true %}{% endif %}{% endfor %}{{ before.role }}"
    ),
    "serves tools": each(
        "{% if m.get('tool_calls') or 'name' in m or m.role == 'tool' or m.content is not string %}"
        "{% for other in messages %}{{ other.content }}{% endfor %}{% endif %}"
    ),
    "collects the system prompt": each(
        "",
        "{% set n = namespace(text='') %}{% for m in messages %}{% if m.role == 'system' %}"
        "{% set n.text = n.text + m.content %}{% endif %}{% endfor %}{{ n.text }}",
    ),
    "counts only to refuse": each(
        "{% if (m.role == 'user') != n.n % 2 %}{{ raise_exception('Take turns.') }}{% endif %}{% set n.n = n.n + 1 %}",
        "{% set n = namespace(n=0) %}",
    ),
    "a mode that shows later": each(
        "{% if 'So 7.' in m.content %}{% set n.on = true %}{% endif %}{{ '!' if n.on and m.content.endswith('18') }}",
        "{% set n = namespace(on=false) %}",
    ),
}
NOT_LOCAL = {
    "numbers": each("{{ loop.index if m.role == 'user' }}"),
    "every third": each("{{ loop.index0 % 3 }}"),
    "seldom": each("{{ '!' if loop.index0 % 27 == 0 }}"),
    "cycles": each("{{ loop.cycle('a', 'b', 'c') }}"),
    "counts": each("{% set n.n = n.n + 1 %}{{ n.n if m.role == 'user' }}", "{% set n = namespace(n=0) %}"),
    "length of an alias": each("{{ c | length }}", "{% set b = messages %}{% set c = b[1:] %}"),
    "length of a choice": each("{{ b | length }}", "{% set b = messages if true else [] %}"),
    "loop in an alias": each("{% set at = loop %}{{ at.index }}"),
    "index in an inner loop's range": each("{% for _ in range(loop.index) %}.{% endfor %}"),
    "filtered": each("{{ loop.index0 % 2 }}", over="messages if '5' not in m.content"),
    "twice": each("") + each(""),
}
# In these, what a turn says shows only in a later one, and no number in the source tells which.
STATE = "{% set n = namespace(n=0, text='', at=0) %}"
SETS, ASKS = "{% if m.content == 'So 7.' %}", "{% if m.content.split()[-1] == '18' %}"
DELAYED = {
    "five turns later": each(
        SETS + "{% set n.n = 1 %}{% elif n.n and m.role == 'assistant' %}{% set n.n = n.n + 1 %}{% endif %}"
        "{{ '!' if n.n > 2 + 3 and m.role == 'user' }}",
        STATE,
    ),
    "a growing text": each("{% set n.text = n.text ~ '.' %}{{ '!' if n.text | length == '38' | int }}", STATE),
    "a note": each(SETS + "{% set n.text = m.content %}{% endif %}" + ASKS + "{{ n.text }}{% endif %}", STATE),
    "a place": each(
        SETS + "{% set n.at = loop.index0 %}{% endif %}" + ASKS + "{{ messages[n.at + 3] }}{% endif %}", STATE
    ),
    "a distance": each(
        SETS + "{% set n.at = loop.index %}{% endif %}{{ '!' if loop.index - n.at == 3 * 3 * 3 - 4 }}", STATE
    ),
    "a number in the text": each(ASKS + "{{ messages[m.content.split()[-1] | int] }}{% endif %}"),
    "a sum of offsets": each(ASKS + "{{ messages[loop.index0 - 4 - 4 - 4 - 4 - 4 - 4] }}{% endif %}"),
    "a search": each(ASKS + "{% for old in messages if '7' in old.content %}{{ old.content }}{% endfor %}{% endif %}"),
    "a filter": each(ASKS + "{{ messages | map(attribute='content') | select('eq', 'So 7.') | join }}{% endif %}"),
    "a place on request": each(ASKS + "{{ loop.index }}{% endif %}"),
    "a test of another kind": each(
        "{% if 'so 7' in m.content | lower %}{% set n.n = 1 %}{% endif %}" + ASKS + "{{ n.n }}{% endif %}", STATE
    ),
    "a macro": each(
        "{{ note(n, m) }}" + ASKS + "{{ n.n }}{% endif %}",
        STATE + "{% macro note(state, m) %}" + SETS + "{% set state.n = 1 %}{% endif %}{% endmacro %}",
    ),
    "a break": each(
        ASKS + "{{ messages[n.at].content }}{% endif %}",
        STATE + "{% for m in messages %}{% set n.at = loop.index0 %}" + SETS + "{% break %}{% endif %}{% endfor %}",
    ),
    "a comparison with the last": each("")
    + "{% for m in messages[:-1] if m.content[3:] == messages[-2].content[4:] %}{{ m.content }}{% endfor %}",
    "the next turn": each("{{ '!' if loop.previtem and loop.previtem.content == 'So 7.' }}"),
}


def templates():
    sources = LOCAL | NOT_LOCAL | DELAYED
    found = {name: jinja_template(source, SETTINGS, TOKENIZER) for name, source in sources.items()}
    return found | PLAIN_TEMPLATES | {f"fastchat {name}": fastchat_template(name) for name in NAMES}


TEMPLATES = templates()


def turn(number):
    return Message("Why? " * (number * 7 % 5) + str(number), "Data" if number % 3 else None), f"So {number}."


def talk(template, turns):
    conversation = Conversation(template, SETTINGS, ENCODER)
    for message, answer in map(turn, range(turns)):
        yield conversation.ask(message), conversation.rewrites_history
        conversation.record(answer, ENCODER.continuation(answer))


def rendered_whole(template):
    return replace(template, edge_turns=10**6)


def counting(template):
    """The template, and a list of how many turns each of its renderings has."""
    sizes = []

    def render(system, history, message):
        sizes.append(len(history))
        return template.render(system, history, message)

    return replace(template, render=render), sizes


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in DELAYED])
def test_appending_gives_what_the_whole_history_gives(name):
    template = TEMPLATES[name]
    turns = 2 * template.edge_turns + 14
    assert list(talk(template, turns)) == list(talk(rendered_whole(template), turns))


@pytest.mark.parametrize("name", DELAYED)
def test_a_delayed_effect_is_written_as_the_template_writes_it(name):
    template, history = TEMPLATES[name], list(map(turn, range(21)))
    ids = [context.ids for context, _ in talk(template, len(history))]
    for number, (message, _) in enumerate(history[1:], 1):
        added = template.render(SETTINGS.system, history[:number], message).rpartition(f">So {number - 1}.\n")[2]
        assert ENCODER.as_text(ids[number]).endswith(added)


def test_an_empty_answer_is_appended_also_where_the_template_would_refuse_it():
    conversation = Conversation(TEMPLATES["refuses empty messages"], SETTINGS, ENCODER)
    for _ in range(14):
        context = conversation.ask(Message("Hi"))
        conversation.record("", [])
    assert ENCODER.as_text(context.ids) == "<system>Be brief." + "\n<user>Hi\n<assistant>" * 14


def test_a_count_of_turns_may_be_a_variable():
    settings = TemplateSettings(kind="tokenizer", kwargs={"marks": {"at": [41]}})
    template = jinja_template(each("{{ '!' if loop.index0 in marks.at }}"), settings, TOKENIZER)
    last_context, _ = list(talk(template, 24))[-1]
    assert "!<user>20" in ENCODER.as_text(last_context.ids)


@pytest.mark.parametrize("name", [*LOCAL, *PLAIN_TEMPLATES, "fastchat llama-2"])
def test_a_late_turn_renders_only_the_ends_of_the_history(name):
    template, sizes = counting(TEMPLATES[name])
    most = 2 * template.edge_turns + 8
    assert len(list(talk(template, most + 12))) > most >= max(sizes)


@pytest.mark.parametrize("name", ["numbers", "one late turn", "counts", "fastchat chatglm2"])
def test_a_template_that_counts_turns_goes_on_counting(name):
    template, history = TEMPLATES[name], []
    conversation = Conversation(template, SETTINGS, ENCODER)
    for message, answer in map(turn, range(14)):
        context = conversation.ask(message)
        conversation.record(answer, ENCODER.continuation(answer))
        assert ENCODER.as_text(context.ids).endswith(template.render(SETTINGS.system, history, message))
        history.append((message, answer))


@pytest.mark.parametrize(
    "name",
    ["plain", "repeats its opening", "length", "counts", "alpaca", "fastchat llama-2", "fastchat chatglm2", "raw"],
)
def test_truncating_drops_the_fewest_turns_that_are_enough(name):
    template, history, message = TEMPLATES[name], list(map(turn, range(30))), Message("And?")
    contexts = [Conversation(template, SETTINGS, ENCODER, history[start:]).ask(message) for start in range(31)]
    for most in [0, *(len(context.ids) for context in contexts[::3])]:
        fewest = next((start for start, context in enumerate(contexts) if len(context.ids) <= most), 30)
        conversation = Conversation(template, SETTINGS, ENCODER, history)
        assert (conversation.ask(message, most), conversation.dropped_turns) == (contexts[fewest], fewest)


@pytest.mark.parametrize(
    "name", ["plain", "finds the last question", "refuses empty messages", "numbers", "fastchat chatglm2"]
)
@pytest.mark.parametrize("turns", [1000, 10_000])
def test_truncating_never_renders_far_more_turns_than_fit(name, turns):
    template, sizes = counting(TEMPLATES[name])
    conversation = Conversation(template, SETTINGS, ENCODER, list(map(turn, range(turns))))
    assert len(conversation.ask(Message("And?"), 1000).ids) <= 1000
    kept = turns - conversation.dropped_turns
    assert max(sizes) <= 2 * kept + 2 * template.edge_turns
    assert sum(sizes) < 1000


def test_a_history_that_fits_is_rendered_only_a_few_times():
    template, sizes = counting(TEMPLATES["plain"])
    conversation = Conversation(template, SETTINGS, ENCODER, list(map(turn, range(1000))))
    conversation.ask(Message("And?"), 10**6)
    assert (conversation.dropped_turns, sum(sizes) < 4 * 1000) == (0, True)
