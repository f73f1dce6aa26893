"""Models that reason before they answer. Each tiny model here is trained to say one thing."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.engine.detokenizer import ReasoningFormat, ResponseText
from harness.prompts.templates.selection import choose_template
from harness.reasoning import ResponseParts, ends_inside_reasoning, split_at_tags
from harness.runner.driver import answer_start
from tests.driving import chat_ids, journal, stock_greedy, write_prompts
from tests.internals import Encoder, Message, TemplateSettings
from tests.models import CHAT_TEMPLATE, byte_tokenizer, save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

QUESTION = "What is two and three?"
SURE_LOSS = 0.01
# As in gpt-oss, <|end|> closes the reasoning and earlier answers, and <|return|> closes the last answer.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}{% if loop.last and m.role == 'assistant' %}<|return|>{% else %}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
IN_CHANNELS = (
    "<|channel|>analysis<|message|>Is it 6?\n\nNo.<|end|><|start|>assistant<|channel|>final<|message|>It is 5\n\nor so"
)
SCHEMA = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "reasoning_content": {"open_pattern": r"<\|muse\|>\s*", "close": "<|say|>", "content": "text"},
        "content": {"close": "<|end|>", "content": "text"},
    },
}
KINDS = {
    "channels": (CHANNELS, ["<|channel|>", "<|message|>", "<|return|>"], IN_CHANNELS + "<|return|>"),
    "schema": (CHAT_TEMPLATE, ["<|muse|>", "<|say|>"], "<|muse|>Is it 6?\n\nNo.<|say|>\n\nIt is 5\n\nor so<|end|>"),
    "tags": (CHAT_TEMPLATE, [], "<think>\nIs it 6?\n\nNo.\n</think>\n\nIt is 5\n\nor so<|end|>"),
    "special tags": (
        CHAT_TEMPLATE,
        ["<think>", "</think>"],
        "<think>Is it 6?\n\nNo.</think>\n\nIt is 5\n\nor so<|end|>",
    ),
    "opened": (
        CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"),
        ["<think>", "</think>"],
        "Is it 6?\n\nNo.</think>\n\nIt is 5\n\nor so<|end|>",
    ),
}


def tokenizer_of(kind):
    template, specials, _ = KINDS[kind]
    tokenizer = copy.deepcopy(byte_tokenizer(template))
    tokenizer.add_special_tokens({"additional_special_tokens": specials})
    tokenizer.response_template = SCHEMA if kind == "schema" else None
    return tokenizer


@pytest.fixture(scope="module", params=KINDS)
def reasoner(request, tmp_path_factory):
    tokenizer = tokenizer_of(request.param)
    context = chat_ids(tokenizer, QUESTION)
    answer = tokenizer.encode(KINDS[request.param][2], add_special_tokens=False)
    model = tiny_model(vocab_size=len(tokenizer), initializer_range=0.05)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
    # Where a fixed number of steps ends depends on the CPU's rounding, and beams need a model that is sure.
    for _ in range(500):
        loss = model(torch.tensor([context + answer]), labels=torch.tensor([[-100] * len(context) + answer])).loss
        if loss < SURE_LOSS:
            break
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < SURE_LOSS
    assert stock_greedy(model, context, 80, eos_token_id=answer[-1]) == answer
    folder = save(tmp_path_factory.mktemp("reasoner"), model, tokenizer)
    prompts = write_prompts(folder.parent / f"{folder.name}.jsonl", {"prompt": QUESTION, "reference": "5"})
    return request.param, folder, (f"model.name={folder}", f"prompts.path={prompts}"), answer


def test_it_gives_the_tokens_of_generate_and_is_marked_on_its_answer_alone(reasoner, run, tmp_path):
    kind, _, overrides, answer = reasoner
    results = run(*overrides, "sampling.max_new_tokens=80,9")
    whole, cut = results.turns.to_dict("records")
    assert (whole["response_ids"], whole["finish_reason"]) == (answer, "eos")
    assert (whole["reasoning"], whole["final_response"]) == ("Is it 6?\n\nNo.", "It is 5\n\nor so")
    assert (whole["extracted_answer"], whole["correct"], "Is it 6?" in whole["response"]) == ("5", True, True)
    reasoned = tokenizer_of(kind).decode(answer[: whole["reasoning_tokens"]])
    assert reasoned.endswith(("No.<|end|>", "No.<|say|>", "</think>"))
    assert (cut["final_response"], cut["correct"]) == ("", False)
    assert list(results.summary["reasoning_tokens"]) == [whole["reasoning_tokens"], 9]

    exported = harness.export(results.path, format="fastchat", to=tmp_path / "answers")
    assert {json.loads(file.read_text())["choices"][0]["turns"][0] for file in exported} == {"It is 5\n\nor so", ""}


def test_a_stop_string_ends_only_the_answer(reasoner, run):
    results = run(*reasoner[2], r"sampling.stop='\n\n'", "sampling.num_beams=1,2")
    assert list(results.turns["final_response"]) == ["It is 5"] * 2
    assert list(results.turns["finish_reason"]) == ["stop"] * 2


def test_hidden_reasoning_is_no_part_of_a_rendered_history(reasoner, run, tmp_path):
    kind, folder, _, _ = reasoner
    prompts = write_prompts(tmp_path / "two.jsonl", [QUESTION, "Sure?"])
    results = run(f"model.name={folder}", f"prompts.path={prompts}", "template.history=render")
    seen = tokenizer_of(kind).decode(journal(results)[1]["context"])
    assert ("It is 5" in seen, "Is it 6" in seen) == (True, kind == "tags")


@pytest.mark.parametrize("reasoner", ["tags"], indirect=True)
def test_by_default_separate_conversations_follow_a_template_that_drops_reasoning(reasoner, run, tmp_path):
    dropping = tmp_path / "dropping.jinja"
    dropping.write_text(CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1].lstrip()"))
    drops = ("template=jinja", f"template.path={dropping}")
    two = f"prompts.path={write_prompts(tmp_path / 'two.jsonl', [QUESTION, 'Sure?'])}"
    given = (f"model.name={reasoner[1]}", "sampling.max_new_tokens=50")

    results = run(*given, *drops, two, "template.history=auto,append,render")
    assert [saved.spec.by_key["template.history"] for saved in results.runs] == ["render", "append"]
    assert "history: render" in (results.runs[0].path / "config.yaml").read_text()
    seen = [tokenizer_of("tags").decode(journal(results, number)[1]["context"]) for number in (0, 1)]
    assert [("It is 5" in text, "Is it 6" in text) for text in seen] == [(True, False), (True, True)]

    for others in ((two,), (*drops, two, "prompts.conversation=continuous"), (*drops, "prompts.message=Hi")):
        (saved,) = run(*given, *others).runs
        assert saved.spec.by_key["template.history"] == "append"


def test_a_template_that_writes_only_the_final_channel_drops_reasoning():
    templates = {kind: choose_template(TemplateSettings(), tokenizer_of(kind), "m").template for kind in KINDS}
    assert [kind for kind, template in templates.items() if template.drops_reasoning()] == ["channels"]


@given(st.sampled_from(["channels", "schema"]), st.lists(st.sampled_from(["a", " b", "<", "\n", "é"]), max_size=4))
def test_a_schema_s_parts_are_those_that_transformers_parses(kind, words):
    tokenizer = TOKENIZERS[kind]
    text = KINDS[kind][2].replace("No.", "No." + "".join(words)).replace("or so", "".join(words) + "so")
    ids = tokenizer.encode(text, add_special_tokens=False)[:-1]
    reader = ReasoningFormat(tokenizer, Encoder(tokenizer).special_ids).reader("")
    response = ResponseText(tokenizer, (), reader)
    for token_id in ids:
        response.push(token_id)
    response.finish()
    fields = {"reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}}
    fields["content"] = {"open": "<|channel|>final<|message|>"}
    parsed = tokenizer.parse_response(ids, SCHEMA | {"fields": fields} if kind == "channels" else SCHEMA, prefix="")
    parts = response.parts()
    assert (parts.reasoning, parts.final_response) == (parsed["reasoning_content"], parsed["content"])


@pytest.mark.parametrize("kind", ["tags", "special tags"])
def test_the_first_closing_tag_ends_the_reasoning(kind):
    tokenizer = tokenizer_of(kind)
    reasoned = "<think>Which tag?</think>"
    answer = "It is </think>, as in [/THINK]."
    response = ResponseText(tokenizer, (), ReasoningFormat(tokenizer, Encoder(tokenizer).special_ids).reader(""))
    for token_id in tokenizer.encode(reasoned + answer, add_special_tokens=False):
        response.push(token_id)
    response.finish()
    tokens = len(tokenizer.encode(reasoned, add_special_tokens=False))
    assert response.parts() == ResponseParts("Which tag?", answer, tokens)
    assert split_at_tags(reasoned + answer) == ("Which tag?", answer)


def parts_under(tokenizer, said):
    template = choose_template(TemplateSettings(), tokenizer, "m").template
    form = ReasoningFormat(tokenizer, Encoder(tokenizer).special_ids, template.reasoning_tags)
    response = ResponseText(tokenizer, ["\n\n"], form.reader(template.header()))
    for token_id in tokenizer.encode(said, add_special_tokens=False):
        if not response.stopped:
            response.push(token_id)
    response.finish()
    parts = response.parts()
    return parts and (parts.reasoning, parts.final_response)


CUTS = CHAT_TEMPLATE.replace("m.content", "m.content.split('</muse>')[-1]")
WRAPS = CHAT_TEMPLATE.replace(
    "m.content", "'[A]' ~ m.reasoning_content ~ '[B]' ~ m.content if m.reasoning_content else m.content"
)


@pytest.mark.parametrize(
    ("template", "specials", "opening", "closing"),
    [
        (CHAT_TEMPLATE, [], "<thought>", "</thought>"),
        (CHAT_TEMPLATE, [], "<|begin_of_thought|>", "<|end_of_thought|>"),
        (CHAT_TEMPLATE, ["<seed:think>", "</seed:think>"], "<seed:think>", "</seed:think>"),
        (CHAT_TEMPLATE, ["<|start_reason|>", "<|end_reason|>"], "<|start_reason|>", "<|end_reason|>"),
        (CHAT_TEMPLATE.replace("assistant\n", "assistant\n<thought>\n"), [], "", "</thought>"),
        (CUTS, [], "<muse>", "</muse>"),
        (WRAPS, [], "[A]", "[B]"),
    ],
)
def test_tags_are_the_usual_ones_and_those_of_the_tokenizer_and_template(template, specials, opening, closing):
    tokenizer = copy.deepcopy(byte_tokenizer(template))
    tokenizer.add_special_tokens({"additional_special_tokens": specials})
    assert parts_under(tokenizer, f"{opening}Is it 6?\n\nNo.{closing}\nIt is 5\n\nor so") == (
        "Is it 6?\n\nNo.",
        "It is 5",
    )
    assert parts_under(tokenizer, f"{opening}Is it 6?") == ("Is it 6?", "")


def test_a_template_s_other_tags_are_not_taken_for_those_of_reasoning():
    tools = byte_tokenizer("{% if tools %}<tool_call></tool_call>{% endif %}" + CHAT_TEMPLATE)
    assert parts_under(tools, "<tool_call>add</tool_call>") is None
    analysis = "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    channels = byte_tokenizer(CHANNELS.replace("%}<|start|>{{", f"%}}{analysis}<|start|>{{{{"))
    assert choose_template(TemplateSettings(), channels, "m").template.reasoning_tags.own == ()


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<seed:think>Not </think> yet.</seed:think>5", "5"),
        ("<think>Use <thought>this</thought>?</think>5", "5"),
        ("Use <thought>this</thought>?</think>5", "5"),
        ("<thinking>6?</think>5", "5"),
        ("6?</thought>5", "5"),
        ("5 <reasoning>2 + 3</reasoning>", "5 <reasoning>2 + 3</reasoning>"),
    ],
)
def test_only_the_tag_that_belongs_to_the_reasoning_ends_it(text, answer):
    assert split_at_tags(text)[1] == answer


def test_a_long_tag_at_the_end_of_a_raw_prompt_opens_the_reasoning():
    assert ends_inside_reasoning(answer_start("", Message("Add 2 and 3. <|begin_of_thought|>\n")))
    assert not ends_inside_reasoning(answer_start("", Message("Begin with <|begin_of_thought|> and add 2 and 3.")))


def test_a_turn_that_was_saved_with_its_tags_unknown_is_parted_when_it_is_read(run):
    (turn,) = run("prompts.message=Hi", "sampling.max_new_tokens=1").runs[0].turns
    said = "<thought>6?</thought>5"
    for parsed in (None, ResponseParts(None, said, 0)):  # a local model's, and a server's
        assert replace(turn, response=said, parsed=parsed).parts == ResponseParts("6?", "5", None)


TOKENIZERS = {kind: tokenizer_of(kind) for kind in ("channels", "schema")}
