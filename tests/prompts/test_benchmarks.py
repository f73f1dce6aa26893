"""Benchmark files as they are: choices, contexts, examples, answer prefixes and data sets."""

import json

import pytest

import harness
from harness import InputError
from harness.prompts.templates.conversation import Conversation
from harness.prompts.templates.selection import choose_template
from tests.driving import chat_ids, journal, tokens_by_turn, write_prompts
from tests.internals import CellReader, Encoder, PromptSettings, read_source
from tests.models import byte_tokenizer
from tests.prompts.files import workbook

SHORT = "sampling.max_new_tokens=3"
FRUIT = "Which is a fruit?\nA. Leek\nB. Plum\nC. Kale\nD. Yam\nAnswer:"
SUM = "What is 2+2?\nA. 3\nB. 4\nC. 5\nD. 6\nAnswer:"
SUMS = [{"question": f"What is {number} and {number}?", "answer": str(2 * number)} for number in range(6)]


def read(path, **settings):
    source = read_source(PromptSettings(path=str(path), **settings), scoring=False)
    return source.prompts, "\n".join(source.notes)


def gist(prompt):
    return prompt.id, prompt.turns[-1].whole, prompt.references and prompt.references[-1]


@pytest.mark.parametrize(
    ("name", "settings", "first", "noted"),
    [
        ("cases/choices.csv", {}, ("1", FRUIT.replace("Which", "Which of these"), ("B",)), "choices in `a` to `d`"),
        ("cases/index_answer.jsonl", {}, ("1", FRUIT, ("B",)), "If 1 is A, add prompts.choice_key=from_1"),
        ("cases/index_answer.jsonl", {"format": "{question}\n{choices}\nAnswer:"}, ("1", FRUIT, ("B",)), ""),
        ("cases/index_answer.jsonl", {"choice_key": "from_1"}, ("1", FRUIT, ("A",)), ""),
        ("cases/arc.jsonl", {}, ("1", "Which is a fruit?\nA. Leek\nB. Plum\nAnswer:", ("B",)), ""),
        ("cases/headerless.csv", {"header": False}, ("1", SUM, ("B",)), ""),
        ("cases/body.jsonl", {}, ("1", "How many has she now?", ("9",)), "the field Body does not reach the model"),
        ("cases/squad.json", {}, ("q1", "Mia lives in Oslo.\n\nWho lives in Oslo?", ("Mia",)), "2 prompts"),
        ("cases/squad.json", {"format": "{question}"}, ("q1", "Who lives in Oslo?", ("Mia",)), "field context does"),
        ("cases/batch.jsonl", {}, ("a1", "Name a tree.", ()), "1 with a system message"),
        ("cases/best_answer.csv", {}, ("1", "What colour is snow?", ("White", "It is white")), ""),
        ("cases/fewshot.jsonl", {}, ("1", "4+4?", ("8",)), "add prompts.recorded=history"),
        ("cases/prefill.jsonl", {"recorded": "prefix"}, ("1", "Give the capital of Peru as JSON.", ()), "prefix"),
    ],
)  # fmt: skip
def test_each_shared_case(shared, name, settings, first, noted):
    prompts, notes = read(shared / name, **settings)
    assert (gist(prompts[0]), noted in notes) == (first, True)


def test_a_table_without_a_header_is_refused_with_the_key_that_reads_it(shared):
    with pytest.raises(InputError, match=r"prompts\.header=false"):
        read(shared / "cases" / "headerless.csv")


def test_control_tokens_in_a_prompt_are_named(shared, cli):
    _, _, printed = cli(f"prompts.path={shared}/cases/special.jsonl", "--dry-run")
    assert "the prompt 1 holds <s>, </s> and <|end|>" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("name", "count", "first_id", "ending", "reference"),
    [
        ("math500.jsonl", 500, "test/precalculus/807.json", r"2 \pi.$", r"\left( 3, \frac{\pi}{2} \right)"),
        ("mmlu_abstract_algebra_test.csv", 100, "1", "over Q.\nA. 0\nB. 4\nC. 2\nD. 6\nAnswer:", "B"),
        ("mmlu_abstract_algebra_dev.csv", 5, "1", "field.\nA. 0\nB. 1\nC. 2\nD. 3\nAnswer:", "B"),
        ("bbh_date_understanding.json", 250, "1", "(F) 07/25/1937", "(B)"),
        ("ifeval_20.jsonl", 20, "1000", "part 3*.", ""),
        ("arena_hard_20.jsonl", 20, "328c149ed45a41c0b9d6f14659e63599", "folk tune.", ""),
        ("gsm8k_solutions_200.jsonl", 200, "1", "market?", "A: 18"),
        ("HumanEval.jsonl.gz", 164, "HumanEval/0", '"""\n', "return False\n"),
    ],
)
def test_a_public_benchmark_needs_only_its_path(shared, name, count, first_id, ending, reference):
    prompts, notes = read(shared / "data" / name)
    prompt_id, text, references = gist(prompts[0])
    assert (len(prompts), prompt_id, text.endswith(ending), "Warning" in notes) == (count, first_id, True, False)
    assert "".join(references).endswith(reference)


def test_a_field_that_was_a_meta_column_stays_one(shared):
    for name, fields in (("data/ifeval_20.jsonl", {"key"}), ("cases/best_answer.csv", {"Best Answer"})):
        assert fields <= read(shared / name)[0][0].meta.keys()


ROWS = "Which is a fruit?,Leek,Plum,Kale,Yam,{}\nWhich is a bird?,Wren,Cod,Ant,Eel,{}\nRed?,Sky,Sea,Ice,Blood,{}\n"
LETTERS = ("B", "A", "D")


@pytest.mark.parametrize(
    ("header", "answers"),
    [
        ("Question,a,b,c,d,Answer", "bad"),
        ("QUESTION,Option A,Option B,Option C,Option D,Correct Answer", ("(B)", "(A)", "(D)")),
        ("question,choice_1,choice_2,choice_3,choice_4,label", "214"),
        ("question,Option 1,Option 2,Option 3,Option 4,Correct", ("Option B", "A. Wren", "D)")),
        ("question,opa,opb,opc,opd,answer", "103"),
        ("question,Answer A,Answer B,Answer C,Answer D,Key", LETTERS),
        ("question,(A),(B),(C),(D),answer", ("plum", "Wren", "Blood ")),
        (None, LETTERS),
    ],
)
@pytest.mark.parametrize("saved_as", [",", ";", "\t", "xlsx"])
def test_variants_of_a_sheet_give_the_same_prompts(tmp_path, header, answers, saved_as):
    def prompts_of(text, saved_as, **settings):
        path = tmp_path / ("sheet.xlsx" if saved_as == "xlsx" else "sheet.csv")
        if saved_as == "xlsx":
            rows = [[int(cell) if cell.isdigit() else cell for cell in line.split(",")] for line in text.splitlines()]
            path.write_bytes(workbook(Quiz=rows))
        else:
            path.write_text(text.replace(",", saved_as))
        return list(map(gist, read(path, **settings)[0]))

    clean = prompts_of("question,A,B,C,D,answer\n" + ROWS.format(*LETTERS), ",")
    assert clean[0] == ("1", FRUIT, ("B",))
    assert prompts_of(f"{header or ''}\n" + ROWS.format(*answers), saved_as, header=bool(header)) == clean


@pytest.mark.parametrize(
    "fields",
    [
        {"options": ["A. Leek", "B. Plum", "C. Kale", "D. Yam"], "answer": "B"},
        {"options": {"A": "Leek", "B": "Plum", "C": "Kale", "D": "Yam", "E": None}, "answer": "Plum"},
        {"choices": {"text": ["Leek", "Plum", "Kale", "Yam"], "label": list("1234")}, "answerKey": "2"},
    ],
)
def test_choices_in_one_field(tmp_path, fields):
    path = write_prompts(tmp_path / "set.jsonl", {"question": "Which is a fruit?"} | fields)
    assert gist(read(path)[0][0]) == ("1", FRUIT, ("B",))


@pytest.mark.parametrize(
    ("fields", "asked"),
    [
        ({"instruction": "Pick.", "input": "Fruit?"}, "Pick.\n\nFruit?\nA. Leek\nB. Plum\nAnswer:"),
        ({"instruction": "Pick.", "input": "A. Leek\nB. Plum"}, "Pick.\n\nA. Leek\nB. Plum"),
        ({"question": "Fruit?\n(A) leek.\n(B) plum."}, "Fruit?\n(A) leek.\n(B) plum."),
        ({"question": "Fruit?\nA. Leek\nB. Plum", "options": ["A", "B"]}, "Fruit?\nA. Leek\nB. Plum"),
        ({"question": "A. It is red\nB. It is sweet"}, "A. It is red\nB. It is sweet\nA. Leek\nB. Plum\nAnswer:"),
    ],
)
def test_choices_are_shown_once_after_the_whole_question(tmp_path, fields, asked):
    path = write_prompts(tmp_path / "set.jsonl", {"options": ["Leek", "Plum"], "answer": "B"} | fields)
    assert gist(read(path)[0][0]) == ("1", asked, ("B",))


def test_a_right_choice_may_be_a_whole_number_written_as_a_decimal(tmp_path):
    path = write_prompts(
        tmp_path / "set.jsonl", {"question": "20 times 20?", "choices": [40.5, 400.0], "answer": 400.0}
    )
    assert gist(read(path)[0][0]) == ("1", "20 times 20?\nA. 40.5\nB. 400\nAnswer:", ("B",))


def test_a_record_whose_choices_cannot_be_shown_gets_a_warning(tmp_path):
    records = [{"question": "Which?", "choices": list(range(100, 100 + count)), "answer": 101} for count in (4, 27)]
    assert "1 of the records are asked without choices" in read(write_prompts(tmp_path / "set.jsonl", *records))[1]


def test_numbers_that_could_count_from_either_end_are_asked_about(tmp_path):
    (tmp_path / "set.csv").write_text("question,A,B,C,D,answer\n" + ROWS.format(1, 2, 3))
    with pytest.raises(InputError, match=r"from 0 or from 1.*choice_key=from_0 or prompts\.choice_key=from_1"):
        read(tmp_path / "set.csv")
    (tmp_path / "set.csv").write_text("question,A,B,C,D,answer\n" + ROWS.format("B", "F", "A"))
    with pytest.raises(InputError, match="line 3: its answer 'F' is none of its 4 choices"):
        read(tmp_path / "set.csv")


def test_operands_called_a_and_b_are_no_choices(tmp_path):
    path = write_prompts(tmp_path / "set.jsonl", {"question": "What is 1 times 0?", "a": 1, "b": 0, "answer": 0})
    assert gist(read(path)[0][0]) == ("1", "What is 1 times 0?", ("0",))


@pytest.mark.parametrize(
    ("fields", "warns"),
    [
        ({"zq": "The miller had three sons."}, True),
        ({"zq": "小明有六支笔又买了三支新的笔"}, True),
        ({"zq": ["Oslo", "Rome"], "answer": "Oslo"}, True),
        ({"zq": "Oslo", "answer": "B"}, True),
        ({"question": "What does this print?", "zq": "x = 1; print(x + 1)"}, True),
        ({"zq": "Nordic capitals"}, False),
        ({"zq": "Add the two of them up.\n#### 4"}, False),
        ({"zq": "https://example.org/a"}, False),
    ],
)
def test_an_unused_field_is_judged_by_its_content(tmp_path, fields, warns):
    _, notes = read(write_prompts(tmp_path / "set.jsonl", {"question": "Which one?", "answer": "4"} | fields))
    assert "The text in `zq` reaches neither" in notes
    assert ("the field zq does not reach the model" in notes) == warns


def test_a_request_s_own_settings_are_named(tmp_path):
    request = {"custom_id": "a", "body": {"model": "m", "temperature": 0, "input": "Hi", "instructions": "Be brief."}}
    (prompt,), notes = read(write_prompts(tmp_path / "set.jsonl", request))
    assert (prompt.system, "model, temperature is not applied" in notes) == ("Be brief.", True)


def test_a_context_is_tokenised_apart_and_a_format_string_whole(run, tmp_path):
    tokenizer = byte_tokenizer()
    path = write_prompts(tmp_path / "set.jsonl", {"context": "Look at ", "question": "the sea?"})
    (apart,) = journal(run(f"prompts.path={path}", SHORT))
    head, tail = ("<s><|start|>user\nLook at ", "the sea?<|end|>\n<|start|>assistant\n")
    head_ids, tail_ids = (tokenizer.encode(text, add_special_tokens=False) for text in (head, tail))
    assert apart["context"] == head_ids + tail_ids != chat_ids(tokenizer, "Look at the sea?")

    sweep = harness.config.compose.compose_sweep(
        harness.config.compose.Arguments([f"prompts.path={path}", "prompts.format='{context}{question}'"])
    )
    (cell,) = CellReader(sweep).cells()
    assert cell.prompts[0].as_data()["turns"] == [{"text": "Look at the sea?", "input": None}]
    choice = choose_template(cell.settings.template, tokenizer, "any")
    whole = Conversation(choice.template, choice.settings, Encoder(tokenizer)).ask(cell.prompts[0].turns[0])
    assert whole.ids == chat_ids(tokenizer, "Look at the sea?")
    assert tokenizer.decode(whole.ids[: whole.question_start]) == head + "the"


def test_a_record_s_limit_holds_unless_one_is_typed(run, tmp_path):
    path = write_prompts(tmp_path / "set.jsonl", {"context": "A text.", "question": "So?", "max_new_tokens": 2})
    for typed, tokens in (((), 2), (("sampling.max_new_tokens=5",), 5)):
        results = run(f"prompts.path={path}", *typed)
        again = harness.rerun(results.path, [f"out={tmp_path / str(tokens)}", "runner.report=false"])
        assert [len(ids) for ids in tokens_by_turn(results).values()] == [tokens]
        assert tokens_by_turn(again) == tokens_by_turn(results)


@pytest.mark.parametrize("history", ["append", "render"])
def test_an_answer_prefix_is_fed_and_is_no_part_of_the_response(run, tmp_path, history):
    path = write_prompts(tmp_path / "set.jsonl", ["One?", "Two?"])
    results = run(f"prompts.path={path}", "prompts.answer_prefix='It is'", f"template.history={history}", SHORT)
    first, second = journal(results)
    tokenizer = byte_tokenizer()
    messages = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "It is"}]
    assert first["context"] == tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert first["response"] == tokenizer.decode(first["response_ids"], skip_special_tokens=True)
    expected = tokenizer.decode(chat_ids(tokenizer, "One?", "It is" + first["response"], "Two?")) + "It is"
    assert tokenizer.decode(second["context"]) == expected


def test_examples_come_before_each_prompt_and_are_encoded_once(run, tmp_path, fed):
    path = write_prompts(tmp_path / "set.jsonl", *SUMS)
    turns = journal(run(f"prompts.path={path}", "prompts.shots=2", "sampling.max_new_tokens=1"))
    examples = [text for record in SUMS[:2] for text in record.values()]
    assert [turn["context"] for turn in turns] == [
        chat_ids(byte_tokenizer(), *examples, record["question"]) for record in SUMS[2:]
    ]
    shared_tokens = turns[0]["measures"]["shared_prefill_tokens"]
    assert shared_tokens > len(chat_ids(byte_tokenizer(), *examples[:3]))
    assert sum(map(sum, fed)) == sum(len(turn["context"]) for turn in turns) - 3 * shared_tokens


def test_examples_from_another_file_are_parted_under_the_raw_template_and_are_saved(run, tmp_path):
    asked = write_prompts(tmp_path / "set.jsonl", *SUMS[3:])
    examples = write_prompts(tmp_path / "examples.jsonl", *SUMS[:3])
    given = (f"prompts.path={asked}", f"prompts.shots_path={examples}", "prompts.answer_prefix=Sum:", "template=raw")
    results = run(*given, "prompts.shots=0,1", SHORT)
    assert list(results.labels.values()) == ["shots=0", "shots=1"]
    seen = byte_tokenizer().decode(journal(results, 1)[0]["context"])
    assert seen == "<s>What is 0 and 0? Sum: 0\n\nWhat is 3 and 3? Sum:"
    with pytest.raises(InputError, match=r"shots=4 is too many: .* holds 3 prompts"):
        run(*given, "prompts.shots=4")
    examples.unlink()
    assert harness.verify(results.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return library


def test_a_data_set_s_folder_is_pinned_and_copied(run, tmp_path, datasets):
    folder = tmp_path / "sums"
    folder.mkdir()
    write_prompts(folder / "train.jsonl", *SUMS[:2])
    write_prompts(folder / "test.jsonl", *SUMS[2:])
    results = run(f"prompts.dataset={folder}", "prompts.shots=1", "prompts.shots_split=train", SHORT)
    assert list(results.turns["prompt"]) == [record["question"] for record in SUMS[2:]]
    assert results.runs[0].spec.by_key["prompts.split"] == "test"
    assert results.runs[0].prompts()[0].history[0][1] == "0"
    both = [f"prompts.dataset={folder}", "prompts.split=train,test", SHORT, f"out={tmp_path / 'both'}"]
    assert list(run(*both).summary["turns"]) == list(run(*both).summary["turns"]) == [2, 4]
    with pytest.raises(InputError, match=r"has no split tset\. Did you mean test"):
        run(f"prompts.dataset={folder}", "prompts.split=tset")

    write_prompts(folder / "test.jsonl", *SUMS[3:])
    assert harness.verify(results.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"
    with pytest.raises(InputError, match="has changed since"):
        run(*both)


def test_a_saved_data_set_s_class_labels_are_read_by_name(tmp_path, datasets):
    record = {"question": "Which is a fruit?", "choices": ["Leek", "Plum", "Kale", "Yam"], "answer": 1}
    table = datasets.Dataset.from_list([record]).cast_column("answer", datasets.ClassLabel(names=list("ABCD")))
    datasets.DatasetDict({"validation": table}).save_to_disk(tmp_path / "saved")
    source = read_source(PromptSettings(dataset=str(tmp_path / "saved")), scoring=False)
    assert (gist(source.prompts[0]), "Warning" in json.dumps(source.notes)) == (("1", FRUIT, ("B",)), False)


def test_a_hub_id_is_loaded_at_the_commit_that_is_saved(tmp_path, datasets, monkeypatch):
    asked = []

    def load_dataset(name, subset, split, revision):
        asked.append((name, subset, split, revision))
        return datasets.Dataset.from_list(SUMS)

    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, revision: type("Info", (), {"sha": "a" * 40}))
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda *_, revision: ["train", "test"])
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = read_source(PromptSettings(dataset="some/sums", subset="main"), scoring=False)
    assert (asked, source.pinned["revision"]) == ([("some/sums", "main", "test", "a" * 40)], "a" * 40)
