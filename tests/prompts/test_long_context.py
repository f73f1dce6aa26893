"""RULER and LongBench: from their own files, and from a stand-in for their copies on the hub."""

import json
import shutil
import sys

import pytest

import harness
from harness import InputError
from tests.driving import chat_ids, journal, tokens_by_turn, write_prompts
from tests.internals import PromptSettings, read_source
from tests.models import byte_tokenizer
from tests.prompts.files import json_lines, select

CONTEXT = 1024  # of the tiny model
FORMATS = {
    "qasper": "Read.\n{context}\n\nBe brief.\n\nAsked: {input}\nSaid:",
    "trec": "Sort.\n{context}\n{input}",
    "samsum": "Shorten.\n{context}\n\n{input}",
}
PINS = {
    "simonjegou/ruler": "24adceac8a0e6532936e8d721cd9e9084d2e4686",
    "Xnhyacinth/LongBench": "2e9ade51ebf45d98942056c0716234f9d5d257d5",
}
LIMITS = {"qasper": 4, "trec": 2, "samsum": 6}
NEEDLE = {"input": "Keys: 7.\nWhat is the key? The special magic key is", "outputs": ["7"], "length": 12}


def longbench_record(task, **changes):
    record = {"context": "A text.\n", "input": "Why?", "answers": ["So"], "dataset": task, "all_classes": ["So", "No"]}
    return record | {"_id": f"id-{task}"} | changes


@pytest.fixture
def protocol(tmp_path):
    folder = tmp_path / "protocol"
    folder.mkdir()
    (folder / "dataset2prompt.json").write_text(json.dumps(FORMATS))
    (folder / "dataset2maxlen.json").write_text(json.dumps(LIMITS))
    return str(folder)


def test_ruler_s_file_is_parted_into_context_question_and_prefix(shared):
    path = shared / "data" / "ruler_niah_multikey_3.jsonl"
    for prompt, record in zip(select(benchmark="ruler", path=str(path)), json_lines(path), strict=True):
        (message,) = prompt.turns
        assert message.text + message.answer_prefix == record["input"]
        assert message.text[message.context_end :].startswith("What is the special magic uuid")
        assert message.answer_prefix.startswith("The special magic uuid")
        assert (prompt.references, prompt.max_new_tokens) == ((tuple(record["outputs"]),), 128)
        assert prompt.meta["task"] == "niah_multikey_3"


@pytest.mark.parametrize(
    ("task", "context", "question", "limit"),
    [
        ("vt", "Question: Which? Answer: X\nVAR Y = 1\n", "Question: Which now?", 30),
        ("cwe", "Question: Words? Answer: a\n1. b\n", "Question: Words?", 120),
        ("fwe", "... a b\n", "Question: Words?", 50),
        ("qa_2", "Answer the question based on it.\nText.\n", "Answer the question based on it.\nQuestion: Who?", 32),
    ],
)
def test_ruler_s_other_families_in_older_and_newer_files(tmp_path, task, context, question, limit):
    (tmp_path / task).mkdir()
    older = {"input": f"{context}{question} Answer: It is", "outputs": ["Y"]}
    newer = {"input": context + question, "answer_prefix": " Answer: It is", "outputs": ["Y"]}
    write_prompts(tmp_path / task / "validation.jsonl", older, newer)
    for prompt in select(benchmark="ruler", path=str(tmp_path)):
        (message,) = prompt.turns
        parts = (message.text[: message.context_end], message.text[message.context_end :], message.answer_prefix)
        assert (parts[0], parts[1].strip(), parts[2].strip()) == (context, question, "Answer: It is")
        assert (prompt.meta["task"], prompt.max_new_tokens) == (task, limit)


def test_ruler_runs_and_is_scored_by_the_share_of_its_references(run, tmp_path):
    path = write_prompts(tmp_path / "niah_multivalue.jsonl", NEEDLE)
    given = ("prompts=ruler", f"prompts.path={path}", "sampling.max_new_tokens=8")
    (turn,) = journal(run(*given))
    seen = "<s><|start|>user\nKeys: 7.\nWhat is the key? <|end|>\n<|start|>assistant\nThe special magic key is"
    assert byte_tokenizer().decode(turn["context"]) == seen
    write_prompts(path, NEEDLE | {"outputs": [turn["response"].strip()[:2], "unsaid", "nor this", "or that"]})
    turns = run(*given).turns
    assert turns[["ruler", "correct", "meta.task"]].to_numpy().tolist() == [[0.25, False, "niah_multivalue"]]


def longbench_cut(tokenizer, text, max_length):
    ids = tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.decode(ids[: max_length // 2]) + tokenizer.decode(ids[-(max_length // 2) :])


@pytest.mark.parametrize(("task", "limit"), [("multi_news", 512), ("multifieldqa_zh", 64)])
def test_longbench_s_files_are_cut_scored_resumed_and_verified(shared, run, stop_after, tmp_path, task, limit):
    pytest.importorskip("jieba")
    pytest.importorskip("rouge")
    folder = shared / "data" / "longbench"
    out = tmp_path / "stopped"
    given = ("prompts=longbench", f"prompts.path={folder / task}.jsonl", f"prompts.protocol_dir={folder}", f"out={out}")
    with stop_after(1):
        run(*given, "runner.batch_size=1", "prompts.limit=2")
    results = harness.resume(out)
    tokenizer = byte_tokenizer()
    text = json.loads((folder / "dataset2prompt.json").read_text())[task]
    for turn, record in zip(journal(results), json_lines(folder / f"{task}.jsonl")[:2], strict=True):
        whole = text.format(**record)
        kept = len(tokenizer.encode(whole, add_special_tokens=False)) - turn["cut_tokens"]
        # LongBench leaves a replacement mark for each character that it splits, and we leave nothing.
        cuts = [longbench_cut(tokenizer, whole, kept + split).replace("\ufffd", "") for split in range(5)]
        assert turn["context"] in [chat_ids(tokenizer, cut) for cut in cuts[: 1 if task == "multi_news" else None]]
        assert CONTEXT - 12 < len(turn["context"]) + limit <= CONTEXT
        assert len(turn["response_ids"]) == limit or turn["finish_reason"] == "eos"
        assert (turn["prompt_id"], turn["references"]) == (record["_id"], record["answers"])
    assert results.turns["longbench"].between(0, 1).all()
    assert set(results.turns["meta.task"]) == {task}
    assert harness.verify(out, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"


def test_ruler_s_file_is_cut_when_asked_and_keeps_its_question(shared, run, stop_after, tmp_path):
    path = shared / "data" / "ruler_niah_multikey_3.jsonl"
    given = ("prompts=ruler", f"prompts.path={path}", "prompts.limit=2", "runner.batch_size=1")
    assert set(run(*given).turns["finish_reason"]) == {"overflow"}
    given += ("runner.on_overflow=cut_middle", "cache=keydiff", "cache.ratio=0.5")
    whole = run(*given)
    with stop_after(1):
        run(*given, f"out={tmp_path / 'stopped'}")
    assert tokens_by_turn(harness.resume(tmp_path / "stopped")) == tokens_by_turn(whole)
    for turn in journal(whole):
        question = byte_tokenizer().decode(turn["context"][turn["span"]["question_start"] :])
        assert question.startswith("What is the special magic uuid")
    assert list(whole.turns["ruler"]) == [0, 0]
    assert harness.verify(whole.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"


def test_some_of_longbench_s_sets_get_no_template_and_each_has_its_limit(run, tmp_path, protocol):
    pytest.importorskip("rouge")
    path = write_prompts(tmp_path / "sets.jsonl", *map(longbench_record, FORMATS))
    turns = journal(run("prompts=longbench", f"prompts.path={path}", f"prompts.protocol_dir={protocol}"))
    assert [byte_tokenizer().decode(turn["context"]) for turn in turns] == [
        "<s><|start|>user\nRead.\nA text.\n\n\nBe brief.\n\nAsked: Why?\nSaid:<|end|>\n<|start|>assistant\n",
        "<s>Sort.\nA text.\n\nWhy?",
        "<s>Shorten.\nA text.\n\n\nWhy?",
    ]
    assert [len(turn["response_ids"]) for turn in turns] == list(LIMITS.values())


def test_samsum_stops_at_a_newline_after_its_first_token(run, tmp_path, protocol):
    pytest.importorskip("rouge")
    (newline,) = byte_tokenizer().encode("\n", add_special_tokens=False)
    path = write_prompts(tmp_path / "sets.jsonl", longbench_record("samsum"), longbench_record("trec"))
    bias = f"{{_target_: transformers.SequenceBiasLogitsProcessor, sequence_bias: [[[{newline}], 99.0]]}}"
    given = (f"prompts.path={path}", f"prompts.protocol_dir={protocol}", f"sampling.processors=[{bias}]")
    samsum, trec = journal(run("prompts=longbench", *given))
    assert (samsum["response_ids"].index(newline), samsum["finish_reason"]) == (1, "eos")
    assert trec["response"] == "\n\n"


def test_longbench_e_is_kept_apart_and_the_tasks_take_turns(tmp_path, protocol):
    (tmp_path / "data").mkdir()
    for name in ("qasper", "qasper_e", "trec"):
        records = [longbench_record(name, _id=f"{name} {number}") for number in (1, 2)]
        write_prompts(tmp_path / "data" / f"{name}.jsonl", *records)
    given = {"benchmark": "longbench", "path": str(tmp_path / "data"), "protocol_dir": protocol}
    assert [prompt.id for prompt in select(**given)] == ["qasper 1", "trec 1", "qasper 2", "trec 2"]
    even = select(**given, subset="qasper_e")
    assert [(prompt.id, prompt.meta["task"]) for prompt in even] == [("qasper_e 1", "qasper"), ("qasper_e 2", "qasper")]


def test_one_set_of_a_folder_needs_neither_the_libraries_nor_the_prompts_of_the_others(tmp_path, protocol, monkeypatch):
    for name in ("qasper", "samsum", "lcc"):
        write_prompts(tmp_path / f"{name}.jsonl", longbench_record(name))
    monkeypatch.setitem(sys.modules, "rouge", None)
    (prompt,) = select(benchmark="longbench", path=str(tmp_path), protocol_dir=protocol, subset="qasper")
    assert prompt.id == "id-qasper"


def test_ruler_s_lengths_are_not_mixed(tmp_path):
    for length in ("4096", "8192"):
        (tmp_path / length).mkdir()
        write_prompts(tmp_path / length / "niah_single_1.jsonl", NEEDLE)
    with pytest.raises(InputError, match="both hold the task niah_single_1"):
        select(benchmark="ruler", path=str(tmp_path))


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        (NEEDLE, {}, "line 1: neither the record nor the file's name tells its task"),
        (NEEDLE, {"subset": "niah"}, "RULER has no task niah"),
        (NEEDLE, {"subset": "8192"}, "picks a length only on the hub"),
        (NEEDLE, {"subset": "cwe"}, "no question of the task cwe"),
        (NEEDLE | {"task": "niah_single_1"}, {"subset": "niah_single_2"}, "no task niah_single_2. Did you mean"),
        (NEEDLE | {"outputs": []}, {"subset": "niah_single_1"}, "outputs must be a list of one or more texts"),
        (NEEDLE | {"max_new_tokens": 0}, {"subset": "niah_single_1"}, "max_new_tokens must be a whole number"),
        (NEEDLE, {"field": "input"}, "prompts.field does not apply to prompts=ruler"),
    ],
)
def test_what_ruler_refuses(tmp_path, record, settings, message):
    with pytest.raises(InputError, match=message):
        select(benchmark="ruler", path=str(write_prompts(tmp_path / "set.jsonl", record)), **settings)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([longbench_record("qaspar")], "no set qaspar. Did you mean qasper"),
        ([longbench_record(None)], "does not name its set"),
        ([longbench_record("lcc")], "lack the prompt or the limit of lcc"),
        ([longbench_record("trec", all_classes=None)], "it has no all_classes"),
        ([longbench_record("qasper", context=7)], "context must be text"),
        ([longbench_record("qasper")] * 2, "Two prompts have the id id-qasper"),
    ],
)
def test_what_longbench_refuses(tmp_path, protocol, records, message):
    with pytest.raises(InputError, match=message):
        select(benchmark="longbench", path=str(write_prompts(tmp_path / "set.jsonl", *records)), protocol_dir=protocol)


def test_a_broken_protocol_and_a_missing_library_are_named(tmp_path, protocol, monkeypatch):
    given = {"benchmark": "longbench", "path": str(write_prompts(tmp_path / "set.jsonl", longbench_record("samsum")))}
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[longbench\]'"):
        select(**given, protocol_dir=protocol)
    (tmp_path / "protocol" / "dataset2maxlen.json").write_text('{"samsum": "many"}')
    with pytest.raises(InputError, match=r"dataset2maxlen\.json must be a JSON object with a number of tokens"):
        select(**given, protocol_dir=protocol)


def test_the_pinned_protocol_is_longbench_s_own(shared, tmp_path, monkeypatch):
    folder = shared / "data" / "longbench"
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path)

    def served(url, output_file, pooch):
        shutil.copy(folder / url.rpartition("/")[2], output_file)

    monkeypatch.setattr("pooch.core.choose_downloader", lambda *_, **__: served)
    given = {"benchmark": "longbench", "path": str(write_prompts(tmp_path / "set.jsonl", longbench_record("qasper")))}
    assert select(**given) == select(**given, protocol_dir=str(folder))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the hub. A test fills it with records, by data set and subset."""
    datasets = pytest.importorskip("datasets")
    tables = {}
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def load_dataset(name, subset, split, revision):
        assert (split, revision) == ("test", PINS.get(name, "a" * 40))
        return datasets.Dataset.from_list(tables[name, subset])

    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, revision: type("Info", (), {"sha": "a" * 40}))
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda *_, revision: ["test"])
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return tables


def test_ruler_from_the_hub_is_pinned_and_needs_no_hub_again(hub, run, tmp_path):
    record = {"context": "Keys: 7.\n", "question": "Which? ", "answer_prefix": "It is", "answer": ["7"]}
    records = [record | {"task": task, "max_new_tokens": 3} for task in ("vt", "vt", "qa_1")]
    hub["simonjegou/ruler", "4096"] = records
    hub["simonjegou/ruler", "8192"] = records[2:]
    results = run("prompts=ruler")
    assert sorted(results.turns["prompt_id"]) == ["qa_1-1", "vt-1", "vt-2"]
    assert {len(ids) for ids in results.turns["response_ids"]} == {3}
    assert results.runs[0].spec.by_key["prompts.revision"] == PINS["simonjegou/ruler"]
    assert list(run("prompts=ruler", "prompts.subset=vt").turns["meta.task"]) == ["vt", "vt"]
    assert list(run("prompts=ruler", "prompts.subset=8192").turns["meta.task"]) == ["qa_1"]
    hub.clear()
    assert harness.verify(results.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"


@pytest.mark.parametrize(
    ("task", "context", "question", "prefix"),
    [
        ("qasper", "Read.\nA text.\n\n\nBe brief.\n\n", "Asked: Why?\n", "Said:"),
        ("trec", "Sort.\nA text.\n\n", "Wh", "y?"),
    ],
)
def test_longbench_from_the_hub_gives_the_prompts_of_its_files(
    hub, tmp_path, protocol, task, context, question, prefix
):
    record = longbench_record(task)
    path = write_prompts(tmp_path / "set.jsonl", record)
    del record["input"]
    record |= {"context": context, "question": question, "answer_prefix": prefix, "task": task, "max_new_tokens": 24}
    hub["some/copy", task] = [record]
    given = {"benchmark": "longbench", "protocol_dir": protocol, "subset": task}
    assert select(**given, dataset="some/copy") == select(**given, path=str(path))
    record["context"] = "Another wording."
    assert "not the protocol's" in " ".join(read_source(PromptSettings(**given, dataset="some/copy"), False).notes)


@pytest.mark.parametrize(
    ("task", "asked", "question", "cue"),
    [
        ("samsum", "Hi.\nSummary: ", "Hi.\nSummary: ", "Summary:"),
        ("samsum", "Who?\nAnswer:\n", "Who?\nAnswer:\n", "Answer:"),
        ("trec", "Who?\nType:", "Who?\n", "Type:"),
    ],
)
def test_a_cue_in_the_hub_s_question_is_given_once(hub, protocol, task, asked, question, cue):
    context = FORMATS[task].format(context="A text.", input="")
    hub["some/copy", task] = [longbench_record(task, context=context, question=question, answer_prefix=cue)]
    (prompt,) = select(benchmark="longbench", protocol_dir=protocol, subset=task, dataset="some/copy")
    assert prompt.turns[0].text == FORMATS[task].format(context="A text.", input=asked)


@pytest.mark.parametrize("name", ["Xnhyacinth/LongBench", "some/copy"])
def test_longbench_s_pin_holds_for_its_own_copy_alone(hub, protocol, cli, name):
    hub[name, "trec"] = [longbench_record("trec")]
    other = [] if name in PINS else [f"prompts.dataset={name}"]
    given = ("prompts=longbench", "prompts.subset=trec", f"prompts.protocol_dir={protocol}", *other)
    assert cli(*given, "--dry-run")[0] == 0
