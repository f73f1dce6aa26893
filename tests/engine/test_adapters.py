import json
import shutil

import peft
import pytest

import harness
from harness import InputError
from tests.driving import answer_of, chat_ids, journal, manifest, stock_greedy
from tests.models import (
    CHAT_TEMPLATE,
    END,
    EOS,
    byte_tokenizer,
    encoder_tokenizer,
    save,
    save_adapter,
    tiny_encoder_decoder,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("no_table_files")

QUICK = ("prompts.message=Hello", "sampling.max_new_tokens=12")
IDS = chat_ids(byte_tokenizer(), "Hello")


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    one = save_adapter(folder / "one", tiny_model())
    two = save_adapter(folder / "two", tiny_model(), 1, target_modules=["v_proj"])
    return one, two


def stock_tokens(*folders):
    """Merged one after another, which the harness never does."""
    model = tiny_model()
    for folder in folders:
        model = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    return stock_greedy(model, IDS, 12, eos_token_id=[EOS, END])


def test_adapters_sweep_against_the_base_model(run, adapters):
    one, two = adapters
    results = run(*QUICK, f"model.adapters=[{one}],[],[{one},{two}],[{two}]")
    expected = [stock_tokens(one), stock_tokens(), stock_tokens(one, two), stock_tokens(two)]
    assert [journal(results, number)[0]["response_ids"] for number in range(4)] == expected
    assert (
        len(set(map(tuple, expected))) == len(set(results.labels)) == results.summary["model.adapters"].nunique() == 4
    )


@pytest.mark.parametrize("settings", [{"model.max_cpu_memory": "100KB"}, {"cache": "sink"}], ids=str)
def test_an_adapter_applies_to_offloaded_layers_and_any_cache(tiny_folder, adapters, settings):
    model = harness.ChatModel({"model": {"name": tiny_folder, "device": "cpu", "adapters": adapters[0]}} | settings)
    assert answer_of(model, "Hello", max_new_tokens=12).response_ids == stock_tokens(adapters[0])


def test_an_adapter_applies_to_an_encoder_decoder_model(tmp_path):
    base = tiny_encoder_decoder()
    folder, adapter = save(tmp_path / "m", base, encoder_tokenizer()), save_adapter(tmp_path / "a", base)
    ids = encoder_tokenizer().encode("Hello")
    model = harness.ChatModel({"model.name": folder, "model.adapters": [adapter]})
    without = stock_greedy(base, ids, 8)
    expected = stock_greedy(peft.PeftModel.from_pretrained(base, adapter).get_base_model(), ids, 8)
    assert answer_of(model, "Hello", max_new_tokens=8, repetition_penalty=1.0).response_ids == expected != without


@pytest.mark.usefixtures("with_table_files")
def test_a_saved_run_pins_its_adapter_s_content(run, adapters, tmp_path):
    copied = shutil.copytree(adapters[0], tmp_path / "copied")
    saved = run(*QUICK, f"model.adapters={copied}")
    shutil.copytree(adapters[1], copied, dirs_exist_ok=True)
    with pytest.raises(InputError, match="has changed"):
        harness.rerun(saved.path, [f"out={tmp_path / 'refused'}"])
    verification = harness.verify(saved.path, [f"model.adapters={adapters[0]}", f"out={tmp_path / 'again'}"])
    assert (verification.verdict, manifest(verification.results)["run_id"]) == ("identical", manifest(saved)["run_id"])


def test_adapters_that_cannot_apply_are_refused(tiny_folder, adapters, tmp_path):
    prefix = shutil.copytree(adapters[0], tmp_path / "prefix")
    (prefix / "adapter_config.json").write_text(json.dumps({"peft_type": "PREFIX_TUNING"}))
    for given, message in [
        (save_adapter(tmp_path / "wide", tiny_model(hidden_size=64)), "other shapes"),
        (save_adapter(tmp_path / "deep", tiny_model(num_hidden_layers=3)), "have no place"),
        (save_adapter(tmp_path / "shallow", tiny_model(num_hidden_layers=1), target_modules=["v_proj"]), "it lacks"),
        (prefix, "takes plain LoRA"),
        (tiny_folder, "not an adapter"),
        (tmp_path / "absent", "There is no folder"),
        ([adapters[0]] * 2, "twice"),
    ]:
        with pytest.raises(InputError, match=message):
            harness.ChatModel({"model.name": tiny_folder, "model.adapters": given})
    with pytest.raises(InputError, match="Give its base model"):
        harness.ChatModel({"model.name": adapters[0]})


def test_what_an_adapter_would_lose_is_refused_or_reported(tiny_folder, adapters, tmp_path, capsys):
    both = shutil.copytree(adapters[0], save(tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(InputError, match="would switch off"):
        harness.ChatModel({"model.name": both, "model.adapters": adapters[1]})
    experts = tiny_model("mixtral")
    offloaded = {"name": save(tmp_path / "m", experts), "device": "cpu", "max_cpu_memory": "140KB"}
    with pytest.raises(InputError, match="which are offloaded"):
        harness.ChatModel({"model": offloaded | {"adapters": save_adapter(tmp_path / "a", experts)}})
    copied = shutil.copytree(adapters[0], tmp_path / "copied")
    for source, warns in ((CHAT_TEMPLATE, False), ("{{ messages }}", True)):
        (copied / "chat_template.jinja").write_text(source)
        harness.ChatModel({"model.name": tiny_folder, "model.adapters": copied})
        assert ("template=jinja" in capsys.readouterr().err) == warns
