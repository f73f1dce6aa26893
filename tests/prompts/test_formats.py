import datetime
import gzip
import io
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness import InputError
from harness.config.config_files import read_keys
from harness.files import readers
from harness.files import workbook as workbook_reader
from harness.files.text import read_bytes
from tests.internals import Message, Prompt
from tests.prompts.files import SUFFIXES, encoded, notes_on, read, workbook

CSV = 'id,prompt,answer\n007,"Café, s\'il vous plaît",4\nNA,"Say ""hi"";\nthen stop",1e5\n'
PROMPTS = (
    Prompt("007", (Message("Café, s'il vous plaît"),), references=(("4",),)),
    Prompt("NA", (Message('Say "hi";\nthen stop'),), references=(("1e5",),)),
)
TRICKY = [" lead", "trail \n", "=1+1", '"q", x;\ty', "null", "007", "\ufeffa", "a\u2028b\x85c", "${x} {y} # z", "👩‍🎨"]


def texts_for(suffix):
    """Every line end in a file is read as a newline, and a workbook holds no control characters."""
    barred = {"csv": "\0\r", "tsv": "\0\r", "xlsx": "".join({*map(chr, range(32))} - {"\t", "\n"}) + "\ufffe\uffff"}
    alphabet = st.characters(codec="utf-8", exclude_characters=barred.get(suffix.removesuffix(".gz"), ""))
    pieces = st.text(alphabet, max_size=6) | st.sampled_from(TRICKY)
    return st.lists(pieces, min_size=1, max_size=3).map("".join).filter(str.strip)


def records_of(texts):
    return [{"id": f"{n}{text}", "prompt": text, "answer": text, "note": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("suffix", [*SUFFIXES, "csv.gz", "parquet.gz"])
def test_any_text_comes_back_as_it_was_written(tmp_path, suffix):
    @settings(max_examples=25)
    @given(st.lists(texts_for(suffix), min_size=1, max_size=4))
    @example(TRICKY)
    def check(texts):
        assert read(tmp_path / f"p.{suffix}", encoded(records_of(texts), suffix)) == tuple(
            Prompt(f"{n}{text}", (Message(text),), meta={"note": text}, references=((text,),))
            for n, text in enumerate(texts)
        )

    check()


@pytest.mark.parametrize("suffix", [*SUFFIXES, "txt"])
def test_any_text_reaches_the_tables(run, tmp_path, suffix):
    @settings(max_examples=2)
    @given(st.lists(texts_for("csv" if suffix == "txt" else suffix), min_size=8, max_size=12))
    def check(drawn):
        texts = [text.replace("\n", "") if suffix == "txt" else text for text in (*TRICKY, *drawn)]
        path = tmp_path / f"p.{suffix}"
        path.write_bytes("\n".join(texts).encode() if suffix == "txt" else encoded(records_of(texts), suffix))
        turns = pd.read_parquet(run(f"prompts.path={path}", "sampling.max_new_tokens=1").path / "turns.parquet")
        assert list(turns["prompt"]) == texts
        if suffix != "txt":
            stored = turns[["prompt_id", "prompt", "reference", "meta.note"]].to_numpy().tolist()
            assert stored == [list(record.values()) for record in records_of(texts)]

    check()


@pytest.mark.parametrize(
    "saved",
    [
        *(CSV.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        *(f"\ufeff{CSV}".encode(name) for name in ("utf-16-be", "utf-32-be")),
        CSV.replace("\n", "\r"),
        'id;prompt;answer\n007;Café, s\'il vous plaît;4\nNA;"Say ""hi"";\nthen stop";1e5',
        'sep=~\nid~prompt~answer\n007~Café, s\'il vous plaît~4\nNA~"Say ""hi"";\nthen stop"~1e5',
        'id, prompt, answer\n007, "Café, s\'il vous plaît", 4\nNA, "Say ""hi"";\nthen stop", 1e5\n',
        f"Questions for Friday\n\n{CSV}",
        f"Prompt,,\n{CSV}",
        CSV.replace("4\n", "4\n\n,,\n  \n") + ",,\n",
        CSV.replace("id,prompt,answer", " ID ,Prompt\xa0,ANSWER "),
        CSV.replace("answer\n", "answer,\n").replace("4\n", "4,\n").replace("5\n", "5,\n"),
    ],
)
def test_however_a_table_was_saved_it_gives_the_same_prompts(tmp_path, saved):
    assert read(tmp_path / "p.CSV", saved) == PROMPTS


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("p.csv", "prompt,answer\nHello, world,1\n", "line 2: it has 3 cells, and the header has 2"),
        ("p.csv", "prompt,answer\nHello, world,\nHi,1\n", "line 2: it has 3 cells"),
        ("p.csv", "id,prompt\n1,Hello\nworld\n", "line 3: it has 1 cell,"),
        ("p.csv", 'id,prompt\n1,"Hello\n2,world\n', "line 2: a quote is never closed"),
        ("p.csv", 'id,prompt\n1,"Hello" she said\n', "line 2: text follows a closing quote"),
        ("p.csv", "id,prompt,Prompt\n1,a,b\n", "line 1: the column prompt appears twice"),
        ("p.csv", "id,prompt\n1,a\nid,prompt\n2,b", "line 3: the header is repeated"),
        ("p.csv", "kind,body\nquestion,Why?\nremark,So.\n", "no header.*'kind', 'body'.*prompts.field"),
        ("p.csv", CSV + "Total,,4\n", "line 5: the prompt is empty"),
        ("p.csv", "prompt\nЖизнь".encode("cp1251"), "line 2: this is not UTF-8"),
        ("p.csv", "prompt\nこんにちは".encode("shift_jis"), "line 2: this is not UTF-8"),
        ("p.csv", "prompt\nCafé\n".encode() + b"Caf\xe9", "line 3: this is not UTF-8"),
        ("p.csv", "prompt\nab\ncd".encode("utf-16")[:-1], "line 3: this is not UTF-16"),
        ("p.csv", b"\xef\xbb\xbfprompt\nCaf\xe9", "line 2: this is not UTF-8"),
        ("p.txt", "id\tprompt\n1\tHello", "looks like TSV"),
        ("p.txt", '{"prompt": "Hello"}', "looks like JSON"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": ""}]', "line 3: the prompt is empty"),
        ("p.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: .*cut short"),
        ("p.json", '{"train": ["a"], "test": ["b"]}', "several lists"),
        ("p.yaml", "First question\nSecond question", "line 1: this is one text"),
        ("p.yaml", "- prompt: a\n  prompt: b", "line 2: prompt appears twice"),
        ("p.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-6], "cut short"),
        ("p.xlsx", "id,prompt", "no readable workbook"),
        ("p.parquet", "id,prompt", "no readable Parquet"),
        ("p.xls", "id,prompt", "does not tell its format"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_place(tmp_path, name, saved, message):
    with pytest.raises(InputError, match=f"(?=(?s:.)*{name})(?s:.)*?(?s:{message})"):
        read(tmp_path / name, saved)


def test_an_omission_is_told(tmp_path):
    read(path := tmp_path / "p.csv", "Title\n\nprompt,category\nCafé,math\nTea,Math\n")
    for told in ("the header is line 3", "math (line 4) and Math (line 5) count as two"):
        assert told in notes_on(path)
    assert read(tmp_path / "p.tsv", 'id\tprompt\n1\t"Hi" she said')[0].turns == (Message('"Hi" she said'),)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Café", "cp1252"), ("Kolik měsíců?", "cp1250"), ("Dağ şu", "cp1254"), ("Жизнь", "cp1251"), ("空は", "shift_jis")],
)
@pytest.mark.parametrize("scoring", [False, True])
def test_an_encoding_is_named_and_never_guessed(tmp_path, text, encoding, scoring):
    saved = f"prompt\r\nTea\r\n{text}\r\n".encode(encoding)
    with pytest.raises(InputError, match=r"(?s)p\.csv, line 3: this is not UTF-8.*prompts\.encoding=cp1252"):
        read(tmp_path / "p.csv", saved, scoring)
    assert read(tmp_path / "p.csv", saved, scoring, encoding=encoding)[1].turns == (Message(text),)


@pytest.mark.parametrize(("saved_as", "named"), [("utf-8", "cp1252"), ("utf-16-le", "utf-16-be"), ("utf-16-le", "gbk")])
def test_an_encoding_that_the_byte_order_mark_belies_is_refused(tmp_path, saved_as, named):
    saved = "\ufeffCafé".encode(saved_as)
    with pytest.raises(InputError, match=f"byte-order mark of UTF-.*Drop prompts.encoding={named}"):
        read(tmp_path / "p.txt", saved, encoding=named)
    assert read(tmp_path / "p.txt", saved, encoding=saved_as)[0].turns == (Message("Café"),)


def test_a_file_that_has_no_key_for_its_encoding_is_offered_none(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes("seed: 1\ntemplate.system: Sois poli, s'il te plaît".encode("cp1252"))
    with pytest.raises(InputError, match=r"mine\.yaml, line 2: this is not UTF-8 text\. Save it as UTF-8\.$"):
        read_keys(path)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("p.json", '{"version": 1, "data": [{"Question": "no"}, {"question": "1.10"}]}'),
        ("p.json", '{"text": "no"}\n{"text": "1.10"}'),
        ("p.jsonl", '["no", "1.10"]'),
        ("p.jsonl", '[{"role": "user", "content": "no"}]\n[{"role": "user", "content": "1.10"}]'),
        ("p.yml", "prompts:\n- no\n- 1.10"),
        ("p.yml", "---\nprompt: no\n---\nprompt: 1.10\n---\n"),
        ("p.json", '{"prompt": ["no", "1.10"], "level": [1, 2]}'),
        ("p.json", pd.DataFrame({"prompt": ["no", "1.10"]}).to_json()),
        ("p.yml", "prompt:\n- no\n- 1.10"),
        ("p.csv", "prompt;notes, text\nno;b, c\n1.10;d, e"),
        ("p.txt", "no\n \n1.10\n\n"),
    ],
)
def test_the_usual_shapes_of_a_list(tmp_path, name, saved):
    found = [(prompt.id, prompt.turns[0].text) for prompt in read(tmp_path / name, saved)]
    assert found == [("1", "no"), ("2", "1.10")]


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "p.xlsx"
    book.active.append(["About this file"])
    sheet = book.create_sheet("Data")
    for row in ([], [None, "id", "prompt", "answer", "day", "level"]):
        sheet.append(row)
    sheet.append([None, 7, "One_x000D_\ntwo", 0.25, datetime.date(2024, 3, 1), 2])
    sheet["B3"].number_format, sheet["D3"].number_format = "000", "0%"
    book.save(path)
    meta = {"day": "2024-03-01", "level": 2}
    assert read(path, path.read_bytes()) == (
        Prompt("007", (Message("One\r\ntwo"),), None, meta, references=(("25%",),)),
    )
    assert "the sheet Data is read, and not Sheet" in notes_on(path)
    for broken in ("=1+1", "#N/A"):
        sheet["D3"] = broken
        book.save(path)
        with pytest.raises(InputError, match="sheet Data, row 3: answer holds"):
            read(path, path.read_bytes())

    both = workbook(A=[["prompt"], ["a"]], B=[["prompt"], ["b"]])
    with pytest.raises(InputError, match=r"prompts\.sheet"):
        read(path, both)
    assert read(path, both, sheet="B")[0].turns == (Message("b"),)
    with pytest.raises(InputError, match=r"prompts\.sheet does not apply"):
        read(tmp_path / "p.csv", CSV, sheet="B")


def test_a_formula_gives_its_stored_result(tmp_path):
    source, data = zipfile.ZipFile(io.BytesIO(workbook(A=[["prompt", "answer"], ["1+1?", 2]]))), io.BytesIO()
    with zipfile.ZipFile(data, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"<v>2</v></c></row></s", b"<f>1+1</f><v>2</v></c></row></s"))
        assert b"<f>" in copy.read("xl/worksheets/sheet1.xml")
    assert read(tmp_path / "p.xlsx", data.getvalue())[0].references == (("2",),)


LAUGHS = "- &a0 {prompt: x}\n" + "".join(f"- &a{n + 1} {{prompt: x, b: [{f'*a{n},' * 9}]}}\n" for n in range(9))


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("p.yaml", LAUGHS, "aliases expanded"),
        ("p.yaml", "- &a {prompt: x, b: *a}", "holds itself"),
        ("p.yaml", "[" * 200_000, "nest"),
        ("p.jsonl", json.dumps({"prompt": "x", "b": json.loads("[" * 120 + "]" * 120)}), "limit is 100 levels"),
        ("p.csv", "prompt" + ",x" * 3000, "2,000 columns"),
    ],
    ids=["aliases", "circle", "deep yaml", "deep json", "wide"],
)
def test_limits_on_nesting_and_width(tmp_path, name, saved, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, saved)


def test_limits_on_size_count_what_is_unpacked(tmp_path, monkeypatch):
    (path := tmp_path / "p.txt.gz").write_bytes(gzip.compress(b"a" * 2_000_000))
    with pytest.raises(InputError, match="over 1 MB, once unpacked"):
        read_bytes(path, most=1_000_000)
    repeated = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a" * 1000] * 500}), repeated)
    for reader, name, data in (
        (readers, "p.parquet", repeated.getvalue()),
        (workbook_reader, "p.xlsx", workbook(A=[["prompt"], *([letter * 30_000] for letter in "abcd")])),
    ):
        monkeypatch.setattr(reader, "MOST_DATA_BYTES", 100_000)
        assert len(data) < 100_000
        with pytest.raises(InputError, match="once unpacked"):
            read(tmp_path / name, data)
    monkeypatch.setattr(readers, "MOST_RECORDS", 2)
    with pytest.raises(InputError, match="records, which is the limit"):
        read(tmp_path / "p.txt", "a\nb\nc")
