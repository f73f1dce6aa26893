"""Models for images and text, run on their text side."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import harness
from harness import InputError
from harness.cache import Full, Sink
from tests.driving import answer_of, chat_ids, journal, logits_under, stock_greedy, stock_logits
from tests.internals import LoadedModel, ModelSettings, open_checkpoint
from tests.models import (
    CHAT_TEMPLATE,
    END,
    EOS,
    WITH_VISION,
    byte_tokenizer,
    random_ids,
    save,
    save_adapter,
    tiny_vision_model,
)

IDS = random_ids(30)


def loaded(folder, *adapters):
    settings = ModelSettings(name=str(folder), device="cpu", adapters=tuple(map(str, adapters)))
    return LoadedModel(open_checkpoint(settings))


def assert_stock(model, stock):
    actual = logits_under(model.backend(Full()), Full(), IDS, 7)
    torch.testing.assert_close(actual, stock_logits(stock, IDS), atol=5e-4, rtol=0)


@pytest.mark.parametrize("architecture", WITH_VISION)
def test_the_text_side_gives_the_stock_logits_and_can_evict(tmp_path, architecture):
    stock = tiny_vision_model(architecture)
    model = loaded(save(tmp_path, stock))
    assert_stock(model, stock)
    assert model.backend(Sink(budget=8)).name == "packed"


def test_mistral_small_4_runs_without_its_vision_tower(tmp_path):
    stock = AutoModelForImageTextToText.from_config(tiny_vision_model("mistral_small4").config.text_config).eval()
    assert_stock(loaded(save(tmp_path, stock)), stock)


def test_a_run_takes_the_processor_s_template_and_gives_the_stock_tokens(run, tmp_path):
    stock = tiny_vision_model("qwen2_5_vl")
    folder = save(tmp_path / "m", stock, byte_tokenizer(None))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    (turn,) = journal(run(f"model.name={folder}", "prompts.message=Hi", "sampling.max_new_tokens=6"))
    assert turn["context"] == chat_ids(byte_tokenizer(), "Hi")
    assert turn["response_ids"] == stock_greedy(stock, turn["context"], 6, eos_token_id=[EOS, END])


def test_a_model_that_needs_an_image_says_so(tmp_path, monkeypatch):
    stock = tiny_vision_model("qwen2_vl")

    def needs_pixels(self, **arguments):
        raise ValueError("You have to specify pixel_values")

    folder = save(tmp_path, stock)
    monkeypatch.setattr(type(stock), "forward", needs_pixels)
    with pytest.raises(InputError, match="cannot run on text alone: You have to specify pixel_values"):
        loaded(folder)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"target_modules": r"model\.language_model\..*_proj", "modules_to_save": ["lm_head"]}),
        ("qwen3_5", {"rank_pattern": {"language_model.layers.1.self_attn.q_proj": 4}, "alpha_pattern": {"v_proj": 3}}),
        ("llama4", {"target_modules": ["q_proj", "v_proj", "lm_head"]}),
        ("mistral_small3", {}),
    ],
)
def test_an_adapter_of_the_class_for_images_applies_to_the_text_side(tmp_path, architecture, options):
    stock = tiny_vision_model(architecture)
    folder = save(tmp_path / "m", stock)
    adapter = save_adapter(tmp_path / "a", stock, **options)
    assert_stock(loaded(folder, adapter), peft.PeftModel.from_pretrained(stock, adapter))


def test_an_adapter_of_the_text_class_applies_to_the_whole_model(tmp_path):
    whole = tiny_vision_model("mistral_small3")
    text = AutoModelForCausalLM.from_config(whole.config.text_config).eval()
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    adapter = save_adapter(tmp_path / "a", text)
    chat = harness.ChatModel({"model.name": save(tmp_path / "m", whole), "model.adapters": adapter})
    adapted = peft.PeftModel.from_pretrained(text, adapter).merge_and_unload()
    expected = stock_greedy(adapted, chat_ids(byte_tokenizer(), "Hi"), 8, eos_token_id=[EOS, END])
    assert answer_of(chat, "Hi", max_new_tokens=8).response_ids == expected
