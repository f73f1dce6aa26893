import copy
import datetime

import pytest
from fastchat.conversation import conv_templates, get_conv_template

from harness import InputError
from harness.engine.models.tokenizer import stand_in_tokenizer
from harness.prompts.templates.conversation import Conversation
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.selection import NAMES, choose_template
from harness.prompts.templates.template import closing_tag
from harness.records import Message
from harness.settings import TemplateSettings
from tests.models import BOS, CHAT_TEMPLATE, END, EOS, START, byte_tokenizer, sentencepiece_tokenizer

QUESTIONS = ["First {question}?", "Second,\nin two lines 😀", "Third"]
ANSWERS = ["An answer.", "Another\nanswer"]


def choose(tokenizer=None, model="some/model", **settings):
    return choose_template(TemplateSettings(**settings), tokenizer or byte_tokenizer(), model)


def converse(tokenizer, answers=ANSWERS, **settings):
    """The conversation and each turn's context, with `answers` as if generated."""
    choice, encoder = choose(tokenizer, **settings), Encoder(tokenizer)
    conversation = Conversation(choice.template, choice.settings, encoder)
    contexts = [conversation.ask(Message(QUESTIONS[0]))]
    for answer, question in zip(answers, QUESTIONS[1:], strict=False):
        conversation.record(answer, encoder.continuation(answer))
        contexts.append(conversation.ask(Message(question)))
    return conversation, contexts


def fastchat_prompt(name, messages, system=None):
    conversation = get_conv_template(name)
    if system is not None:
        conversation.set_system_message(system)
    for index, message in enumerate(messages):
        conversation.append_message(conversation.roles[index % 2], message)
    return conversation.get_prompt()


@pytest.mark.parametrize("name", conv_templates)
@pytest.mark.parametrize("system", [None, "Be {brief}."])
def test_every_fastchat_template_renders_as_fastchat_does(name, system):
    messages = [QUESTIONS[0], ANSWERS[0], QUESTIONS[1], ANSWERS[1], QUESTIONS[2], None]
    try:
        expected = [fastchat_prompt(name, [*messages[:count], None], system) for count in (1, 3, 5)]
    except ValueError:
        with pytest.raises(InputError, match="renders no text"):
            choose(kind="fastchat", name=name)
        return
    if system and system not in expected[0]:
        with pytest.raises(InputError, match="cannot carry a system prompt"):
            choose(kind="fastchat", name=name, system=system)
        return
    _, contexts = converse(byte_tokenizer(), kind="fastchat", name=name, system=system, history="render")
    assert [context.ids for context in contexts] == [
        byte_tokenizer().encode(text.removeprefix("<s>")) for text in expected
    ]


@pytest.mark.parametrize("name", NAMES)
def test_appending_gives_fastchat_s_text_unless_the_user_is_told(name):
    # A model writes the space that FastChat would put between the prompt and the answer.
    gap = fastchat_prompt(name, ["Q", "ANSWER"]).partition("ANSWER")[0].removeprefix(fastchat_prompt(name, ["Q", None]))
    gap = gap if gap.isspace() else ""
    conversation, contexts = converse(byte_tokenizer(), [gap + ANSWERS[0]], kind="fastchat", name=name)
    expected = "<s>" + fastchat_prompt(name, [QUESTIONS[0], ANSWERS[0], QUESTIONS[1], None]).removeprefix("<s>")
    assert conversation.rewrites_history == (name == "yuan2")
    assert (byte_tokenizer().decode(contexts[1].ids) == expected) != conversation.rewrites_history


@pytest.mark.parametrize("name", NAMES)
def test_fastchat_s_stop_rules_are_kept(name):
    stops = Encoder(byte_tokenizer()).stops(choose(kind="fastchat", name=name).template, [], [])
    original = conv_templates[name]
    strings = [original.stop_str] if isinstance(original.stop_str, str) else original.stop_str or []
    own = [string for string in strings if string not in ("</s>", "<|end|>")]
    after_answer = fastchat_prompt(name, ["Q", "ANSWER", "Q", None]).partition("ANSWER")[2].lstrip()
    assert list(stops.strings[: len(own)]) == own
    assert all(tag.startswith("<") and after_answer.startswith(tag) for tag in stops.strings[len(own) :])
    assert stops.token_ids >= {*(original.stop_token_ids or []), *([EOS] if "</s>" in strings else [])}


@pytest.mark.parametrize(
    ("name", "tags"),
    [("vicuna_v1.1", ["</s>"]), ("llama-2", ["</s>"]), ("mpt-7b-chat", ["<|im_end|>"]), ("yuan2", ["<eod>"])],
)
def test_another_tokenizer_stops_where_it_spells_out_a_template_s_end_token(name, tags):
    foreign = stand_in_tokenizer(200)
    stops = Encoder(foreign).stops(choose(foreign, kind="fastchat", name=name).template, [], [])
    assert list(stops.strings) == tags


@pytest.mark.parametrize(
    ("model", "is_base"),
    [("Qwen/Qwen2.5-7B", True), ("Qwen/Qwen3-8B-Base", True), ("Qwen/Qwen3-8B", False), ("Qwen2.5-7B-Instruct", False)],
)
def test_a_base_model_with_a_template_of_its_own_keeps_it_with_a_warning(model, is_base):
    choice = choose(model=model)
    assert (choice.template.name, choice.note.startswith("Warning")) == ("tokenizer", is_base)


def test_a_tokenizer_s_named_templates_are_chosen_by_name():
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = {"rag": "R" + CHAT_TEMPLATE, "tool_use": "T" + CHAT_TEMPLATE}
    with pytest.raises(InputError, match=r"named default. Choose template.variant=rag or template.variant=tool_use"):
        choose(tokenizer)
    assert choose(tokenizer, variant="tool_use").template.render(None, [], Message("Hi")).startswith("T<s>")
    assert choose(tokenizer, kind="raw").template.name == "raw"
    tokenizer.chat_template["default"] = CHAT_TEMPLATE
    assert choose(tokenizer).template.source == CHAT_TEMPLATE
    for other, message in ((byte_tokenizer(), "named rag"), (sentencepiece_tokenizer(), "has no chat template")):
        with pytest.raises(InputError, match=message):
            choose(other, variant="rag")


def test_user_assistant():
    template = choose(kind="user_assistant").template
    assert template.render(None, [(Message("a"), "b")], Message("c")) == "USER: a\nASSISTANT: b \n\nUSER: c\nASSISTANT:"
    assert template.stop_strings == ("\nUSER:",)


def test_alpaca_with_and_without_input():
    render = choose(kind="alpaca").template.render
    assert render(None, [], Message("Add.")) == (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction:\nAdd.\n\n### Response:\n"
    )
    assert render(None, [], Message("Add.", "1 2")) == (
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        "Write a response that appropriately completes the request."
        "\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n"
    )


def test_other_templates_put_the_input_after_the_message():
    assert choose(kind="raw").template.render(None, [], Message("Add.", "1 2")) == "Add.\n\n1 2"


@pytest.mark.parametrize("history", ["append", "render"])
def test_the_tokenizer_s_template_gives_the_ids_of_apply_chat_template(history):
    messages = [{"role": "system", "content": "Be brief."}]
    for question, answer in zip(QUESTIONS, [*ANSWERS, None], strict=True):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    expected = byte_tokenizer().apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    conversation, contexts = converse(byte_tokenizer(), system="Be brief.", history=history)
    assert contexts[-1].ids == expected
    assert not conversation.rewrites_history


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("lmsys/vicuna-7b-v1.3", "vicuna_v1.1"),
        ("/models/vicuna-13b-v1.3", "vicuna_v1.1"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistral"),
        ("meta-llama/Llama-2-7b-hf", "raw"),
        ("mistralai/Mistral-7B-v0.1", "raw"),
        ("codellama/CodeLlama-7b-Python-hf", "raw"),
        ("togethercomputer/RedPajama-INCITE-7B-Base", "raw"),
        ("tiiuae/falcon-7b", "raw"),
        ("EleutherAI/pythia-160m", "raw"),
        ("distilbert/distilgpt2", "raw"),
        ("someone/MagicPrompt-chat", "raw"),
        ("/vicuna/checkpoint-500", "raw"),
        ("/models/my-vicuna-test", "raw"),
        ("/models/peft-run", "raw"),
    ],
)
def test_auto_takes_the_tokenizer_s_then_one_that_fastchat_really_has(model, expected):
    assert choose(byte_tokenizer(), model).template.name == "tokenizer"
    choice = choose(sentencepiece_tokenizer(), model)
    assert choice.template.name == expected
    assert expected in choice.note
    assert choice.note.startswith("Warning") == (expected == "raw")


@pytest.mark.parametrize("history", ["append", "render"])
@pytest.mark.parametrize("kind", ["tokenizer", "jinja", "alpaca", "user_assistant", "raw", "fastchat"])
def test_one_beginning_of_text_token_and_none_later(tmp_path, kind, history):
    (tmp_path / "t.jinja").write_text(CHAT_TEMPLATE)
    source = {"jinja": {"path": str(tmp_path / "t.jinja")}, "fastchat": {"name": "vicuna_v1.1"}}.get(kind, {})
    for context in converse(byte_tokenizer(), kind=kind, history=history, **source)[1]:
        assert [index for index, token_id in enumerate(context.ids) if token_id == BOS] == [0]


@pytest.mark.parametrize("settings", [{"kind": "alpaca"}, {"kind": "raw"}, {"kind": "fastchat", "name": "tulu"}])
def test_sentencepiece_adds_no_space_before_a_later_turn(settings):
    tokenizer = sentencepiece_tokenizer()
    appended, rendered = (converse(tokenizer, history=mode, **settings)[1][-1] for mode in ("append", "render"))
    assert appended.ids == rendered.ids


@pytest.mark.parametrize(
    ("expression", "answer"),
    [("m.content | trim", "Yes. "), ("m.content.split('</think>')[-1]", "<think>Hm.</think>Yes.")],
)
def test_a_template_that_rewrites_answers_is_reported_and_followed_only_when_asked(expression, answer):
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("m.content", expression))
    conversation, (first, second) = converse(tokenizer, [answer])
    assert conversation.rewrites_history
    assert second.ids[: len(first.ids)] == first.ids
    assert f"{answer}<|end|>" in tokenizer.decode(second.ids)
    assert "assistant\nYes.<|end|>" in tokenizer.decode(converse(tokenizer, [answer], history="render")[1][1].ids)


@pytest.mark.parametrize(("answer", "rewritten"), [(" Yes.", False), ("\n\nYes.", True), (" Yes.\n", True)])
def test_trimming_by_a_plain_template_is_reported(answer, rewritten):
    assert converse(byte_tokenizer(), [answer], kind="user_assistant")[0].rewrites_history == rewritten


@pytest.mark.parametrize("kind", ["raw", "user_assistant"])
@pytest.mark.parametrize("history", ["append", "render"])
def test_the_space_that_sentencepiece_drops_from_an_answer_stays_in_the_stream(kind, history):
    tokenizer = sentencepiece_tokenizer()
    choice = choose(tokenizer, kind=kind, history=history)
    conversation, ids = (
        Conversation(choice.template, choice.settings, Encoder(tokenizer)),
        tokenizer.encode("the end")[1:],
    )
    first = conversation.ask(Message("say"))
    conversation.record(" the end" if kind == "raw" else "the end", ids)
    assert conversation.ask(Message("!")).ids[: len(first.ids) + len(ids)] == first.ids + ids
    assert not conversation.rewrites_history


def test_a_template_that_leaves_answers_out_cannot_be_appended_to():
    with pytest.raises(InputError, match=r"template\.history=render"):
        converse(byte_tokenizer("{{ messages[-1].content }}"))


def test_the_template_s_closing_token_and_special_stop_strings_end_an_answer():
    encoder, template = Encoder(byte_tokenizer()), choose().template
    stops = encoder.stops(template, ["<|start|>", "bye"], [EOS])
    assert (stops.token_ids, stops.strings) == ({EOS, END, START}, ("bye",))
    with pytest.raises(InputError, match="can never match"):
        encoder.stops(template, ["bye</s>"], [])


def test_variables_and_the_date_reach_a_template():
    tokenizer = byte_tokenizer("{{ mood }} {{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    choice = choose(tokenizer, kwargs={"mood": "calm"}, date="2020-02-03")
    assert choice.template.render(None, [], Message("Hi")) == "calm 03 Feb 2020 Hi"
    before = datetime.date.today().isoformat()
    assert before <= choose(tokenizer).settings.date <= datetime.date.today().isoformat()


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("{{ messages[-1].content }}", {"system": "Be brief."}, "cannot carry a system prompt"),
        (
            "{% if messages | length > 1 %}{{ raise_exception('No system') }}{% endif %}{{ messages }}",
            {"system": "Be brief."},
            "cannot carry a system prompt",
        ),
        (CHAT_TEMPLATE, {"kwargs": {"enable_thinking": False}}, "never reads template.kwargs.enable_thinking"),
        (CHAT_TEMPLATE, {"kwargs": {"assistant": "Ada"}}, "never reads template.kwargs.assistant"),
        ("{{ prompt }}", {}, "leaves out the user's message"),
        ("a\n{% for %}", {}, "t.jinja, line 2"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("", {}, "is empty"),
    ],
)
def test_a_jinja_file_that_cannot_do_what_is_asked_is_refused(tmp_path, source, settings, message):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(InputError, match=message):
        choose(kind="jinja", path=str(tmp_path / "t.jinja"), **settings)


def test_other_refusals():
    with pytest.raises(InputError, match="raw cannot carry a system prompt"):
        choose(kind="raw", system="Be brief.")
    with pytest.raises(InputError, match="Did you mean llama-2"):
        choose(kind="fastchat", name="llama2")
    with pytest.raises(InputError, match="has no chat template"):
        choose(sentencepiece_tokenizer(), kind="tokenizer")


@pytest.mark.parametrize(
    ("earlier", "last", "tag"),
    [("<|end|>", "<|return|>", "<|return|>"), (" </s>", "", "</s>"), ("<n>", "<n>", None), ("\n", "\n", None)],
)
def test_a_server_stops_at_the_tag_that_closes_a_last_answer(earlier, last, tag):
    source = "{% for m in messages %}{{ m.content }}{{ last if loop.last else earlier }}{% endfor %}"
    choice = choose(byte_tokenizer(source), kwargs={"earlier": earlier, "last": last})
    assert closing_tag(choice.template) == tag
