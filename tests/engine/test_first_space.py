"""SentencePiece drops the space at the start of what it decodes. An answer that goes on with a text keeps it."""

import json

import pytest
import torch

import harness
from tests.driving import edit_journal, journal, run_folder, write_prompts
from tests.models import save, sentencepiece_tokenizer, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")


@pytest.fixture(scope="module")
def spacer(tmp_path_factory):
    """A model that writes nothing but ` x`."""
    tokenizer = sentencepiece_tokenizer()
    model = tiny_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1000
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("▁x"), 0] = 1000
    return f"model.name={save(tmp_path_factory.mktemp('spacer'), model, tokenizer)}", "sampling.max_new_tokens=2"


@pytest.mark.parametrize(
    ("template", "prefix", "response"),
    [("raw", "", " x x"), ("user_assistant", "so", " x x"), ("user_assistant", "", "x x")],
)
def test_the_space_is_dropped_only_after_a_template_s_header(spacer, run, tmp_path, template, prefix, response):
    prompts = write_prompts(tmp_path / "p.jsonl", {"prompt": "if a:\n   ", "answer_prefix": prefix})
    assert run(*spacer, f"prompts.path={prompts}", f"template={template}").turns["response"].item() == response


def test_a_stop_string_may_begin_with_that_space(spacer, run):
    (turn,) = journal(run(*spacer, "template=raw", "prompts.message=a", "sampling.stop=' x'"))
    assert (turn["response"], len(turn["response_ids"])) == ("", 1)


@pytest.mark.usefixtures("with_table_files")
def test_the_history_has_it_once_and_a_folder_that_lacks_it_resumes_and_verifies(spacer, run, tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", ["a", "b"])
    saved = run(*spacer, "template=raw", "template.history=render", f"prompts.path={prompts}")
    assert sentencepiece_tokenizer().decode(journal(saved)[1]["context"][1:]) == "a x xb"

    def as_released(turns):
        turns[:] = [turns[0] | {"response": "x x"}]

    edit_journal(run_folder(saved), as_released)
    manifest = run_folder(saved) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sources": {"harness": "an earlier one"}}))
    assert list(harness.resume(saved.path).turns["response"]) == ["x x", " x x"]
    assert harness.verify(saved.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"
