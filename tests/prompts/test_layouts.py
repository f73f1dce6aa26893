import json
import shutil

import pytest
from fastchat.conversation import get_conv_template
from transformers import AutoTokenizer

import harness
from harness import InputError
from tests.internals import Message, Prompt
from tests.prompts.files import encoded, notes_on, read

TALK = [("system", "Be brief."), ("user", "One?"), ("assistant", "1"), ("user", "Two?"), ("assistant", "2")]
OPENAI = {"messages": [{"role": role, "content": text} for role, text in TALK]}
SHARED_AS = {"user": "human", "assistant": "gpt", "system": "system"}
SHAREGPT = {"conversations": [{"from": SHARED_AS[role], "value": text} for role, text in TALK]}
ASKED = (Message("One?"), Message("Two?"))


@pytest.fixture
def one(tmp_path):
    return lambda record, **settings: read(tmp_path / "p.jsonl", json.dumps(record), **settings)[0]


@pytest.mark.parametrize("record", [OPENAI, SHAREGPT], ids=["openai", "sharegpt"])
@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_recorded_answers_are_references_or_history(tmp_path, record, suffix):
    data = encoded([{name: json.dumps(value) if suffix == "csv" else value for name, value in record.items()}], suffix)
    common = {"id": "1", "numeric_id": True, "system": "Be brief."}
    assert read(tmp_path / f"p.{suffix}", data) == (Prompt(turns=ASKED, references=(("1",), ("2",)), **common),)
    fixed = Prompt(turns=ASKED[1:], history=((ASKED[0], "1"),), references=(("2",),), **common)
    assert read(tmp_path / f"p.{suffix}", data, recorded="history") == (fixed,)
    assert Prompt.from_data(json.loads(json.dumps(fixed.as_data()))) == fixed


def test_alpaca_mt_bench_and_lists_of_right_answers(one):
    alpaca = one({"instruction": "Add", "input": "1 2", "output": "3", "text": "all", "history": [["Hi", "Hello"]]})
    assert (alpaca.turns, alpaca.references, alpaca.meta) == ((Message("Add", "1 2"),), (("3",),), {"text": "all"})
    assert alpaca.history == ((Message("Hi"), "Hello"),)
    assert one({"turns": ["a", "b"], "reference": ["", "B"]}).references == ((), ("B",))
    assert one({"QUESTION": "a", "answers": ["x", 0]}).references == (("x", "0"),)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert one({"messages": [{"role": "user", "content": parts}]}).turns == (Message("a\nb"),)


def test_keys_settle_the_fields(one):
    record = {"id": 1, "uid": "u", "prompt": "p", "body": "b", "answer": "a", "Gold Label": "g", "topic": "t"}
    named = one(record, field="BODY", id_field="uid", reference_field="gold_label", category_field="topic")
    assert named == Prompt("u", (Message("b"),), "t", {"id": 1, "prompt": "p", "answer": "a"}, references=(("g",),))
    assert one(record, reference_field="none").references == ()
    record = {"q": "Pick {0}", "choices": {"text": ["x", "y"]}, "n": 2}
    built = one(record, format="{Q} {{ok}} of {n}:\n{choices[text]}\nnot {choices[text][0]}")
    assert built.turns == (Message("Pick {0} {ok} of 2:\nx\ny\nnot x"),)


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"body": "a"}, {}, "fields are body"),
        ({"prompt": "a", "question": "b"}, {}, "could each be the prompt"),
        ({"prompt": "a"}, {"reference_field": "promt"}, "Did you mean prompt"),
        ({"prompt": 0}, {}, "not text"),
        ({"prompt": "a"}, {"format": "{prompt.__class__}"}, "no field prompt.__class__"),
        ({"prompt": "a"}, {"format": '{"x": 1} {prompt}'}, "a brace of your own"),
        ({"prompt": "a"}, {"format": "Hello"}, "names no field"),
        ({"prompt": "a"}, {"recorded": "history"}, "no effect"),
        ({"prompt": "a", "images": ["cat.png"]}, {}, "it has images"),
        ({"turns": ["a", "b"], "reference": ["x"]}, {}, "1 entries for 2 turns"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, {}, "message 1 holds image_url"),
        ({"messages": [*OPENAI["messages"][:2], {"role": "assistant", "tool_calls": [1]}]}, {}, "message 3 is a tool"),
        ({"messages": OPENAI["messages"][2:]}, {}, "follows no message of the user's"),
        ({"messages": OPENAI["messages"][1::-1]}, {}, "only the first may be"),
    ],
)
def test_what_cannot_run_is_named(one, record, settings, message):
    with pytest.raises(InputError, match=message):
        one(record, **settings)


def test_all_bad_records_are_named_at_once_and_skipped_only_when_asked(tmp_path, run, loads):
    (path := tmp_path / "p.csv").write_text("id,question,history\n1,a,x\n1,b,x\n2, ,x\n3,c,x\n")
    with pytest.raises(InputError, match=r"(?s)line 3: the id 1 is also on line 2.*line 4: the prompt is empty"):
        run(f"prompts.path={path}")
    assert not loads
    assert [prompt.id for prompt in read(path, path.read_bytes(), skip_invalid=True)] == ["1", "3"]
    for told in ("2 of 4 records are left out", "the field history does not reach the model"):
        assert told in notes_on(path, skip_invalid=True)


def test_a_system_message_and_fixed_history_reach_the_model_as_fastchat_renders_them(tmp_path, run, tiny_folder):
    (path := tmp_path / "p.jsonl").write_text(json.dumps(OPENAI))
    common = (f"prompts.path={path}", "sampling.max_new_tokens=2", "prompts.recorded=history")
    results = run(*common, "template=vicuna", "template.system=null,Other")
    for saved, system in zip(results.runs, ("Be brief.", "Other"), strict=True):
        expected = get_conv_template("vicuna_v1.1")
        expected.set_system_message(system)
        for number, text in enumerate(("One?", "1", "Two?", None)):
            expected.append_message(expected.roles[number % 2], text)
        (turn,) = saved.turns
        assert turn.added_ids == AutoTokenizer.from_pretrained(tiny_folder).encode(expected.get_prompt())
    path.unlink()
    assert harness.verify(results.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"

    path.write_text(json.dumps(OPENAI))
    with pytest.raises(InputError, match="cannot carry a system prompt"):
        run(*common, "template=raw")
    assert len(run(*common, "template=raw", "template.system=''").turns) == 1


def test_a_rerun_reads_the_file_again_only_for_prompts_that_its_copy_lacks(tmp_path, run):
    (path := tmp_path / "p.txt").write_text("\n".join("abcdefgh"))
    first = run(f"prompts.path={path}", "sampling.max_new_tokens=1", "prompts.sample=3")
    wider = harness.rerun(first.path, ["prompts.sample=5", f"out={tmp_path / 'wider'}"])
    assert set(first.turns["prompt"]) < set(wider.turns["prompt"])
    shutil.move(path, tmp_path / "gone.txt")
    assert list(harness.rerun(first.path, [f"out={tmp_path / 'same'}"]).turns["prompt"]) == list(first.turns["prompt"])


def test_mt_bench_gives_each_category_its_temperature(tmp_path, run):
    wanted = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1, "other": 0.7}
    wanted |= dict.fromkeys(("extraction", "math", "coding", "reasoning"), 0.0)
    (path := tmp_path / "p.csv").write_text("category,prompt\n" + "".join(f"{name},Hello\n" for name in wanted))
    common = (f"prompts.path={path}", "sampling.max_new_tokens=8")
    turns = run(*common, "sampling=mt_bench").turns
    assert dict(zip(turns["category"], turns["temperature"], strict=True)) == wanted
    plain = run(*common, "sampling=mt_bench", "sampling.temperature=0,0.1,0.7").turns
    assert list(plain["temperature"]) == list(plain["sampling.temperature"])
    both = turns.merge(plain, on=["category", "temperature"])
    assert list(both["response_ids_x"]) == list(both["response_ids_y"])
    assert len(both) == len(wanted)


@pytest.mark.parametrize("cell", ['["a, b", "c"]', "['a, b', 'c']", "['a, b' 'c']"])
def test_a_cell_may_hold_a_list_and_a_json_text_does_not(tmp_path, one, cell):
    path = tmp_path / "p.csv"
    assert read(path, encoded([{"prompt": "q", "answers": cell}], "csv"))[0].references == (("a, b", "c"),)
    assert read(path, encoded([{"turns": cell}], "csv"))[0].turns == (Message("a, b"), Message("c"))
    assert read(path, encoded([{"choices": cell}], "csv"), format="{choices[1]}")[0].turns == (Message("c"),)
    assert one({"turns": ["q"], "answer": cell}).references == ((cell,),)


def test_a_format_hides_no_empty_prompt_and_borrows_no_other_turn_s_reference(one):
    with pytest.raises(InputError, match="the prompt is empty"):
        one({"question": None}, format="Q: {question}")
    assert one({"turns": ["a", "b"], "reference": ["1", "2"]}, format="{turns[0]} Think.").references == ()


def test_trl_and_arena_hard(one):
    trl = one({"prompt": OPENAI["messages"][:4], "completion": OPENAI["messages"][4:]})
    assert (trl.turns, trl.references) == (ASKED, (("1",), ("2",)))
    assert one({"turns": [{"content": "One?"}, {"content": "Two?"}]}).turns == ASKED
    assert one(OPENAI, reference_field="none").references == ()


def test_a_rerun_as_another_task_reads_the_file_for_that_task(tmp_path, run):
    (path := tmp_path / "p.txt").write_text("One line\nAnother line")
    scored = run("task=score", f"prompts.path={path}")
    again = harness.rerun(scored.path, ["task=generate", "sampling.max_new_tokens=1", f"out={tmp_path / 'again'}"])
    assert list(again.turns["prompt"]) == ["One line", "Another line"]
