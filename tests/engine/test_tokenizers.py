"""Reading tokenizers, and what happens where one disagrees with the weights."""

import base64
import copy
import json

import peft
import pytest
import sentencepiece
import torch
from transformers import AutoTokenizer, T5Config
from transformers.models.auto import tokenization_auto

import harness
from harness import InputError
from harness.engine.detokenizer import Detokenizer
from harness.engine.models.checkpoint import open_checkpoint
from harness.prompts.downloads import SHIPPED
from harness.settings import ModelSettings
from tests.driving import answer_of, chat_ids, journal, stock_greedy, write_prompts
from tests.models import (
    CHAT_TEMPLATE,
    END,
    EOS,
    VOCABULARY,
    byte_tokenizer,
    save,
    save_adapter,
    sentencepiece_tokenizer,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("no_table_files")

MESSAGE = "Use <tool> now"


def extended(*tokens, template=CHAT_TEMPLATE):
    tokenizer = copy.deepcopy(byte_tokenizer(template))
    tokenizer.add_tokens(list(tokens or ("<tool>", "<turn>")))
    return tokenizer


def trained_with_tokens(folder, tied=False, tokenizer=None, saves_embeddings=True, **options):
    """Saves an adapter with two more tokens, and gives the model that it makes."""
    model = tiny_model(tie_word_embeddings=tied)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["v_proj"]} | options)
    trained = peft.get_peft_model(model, config)
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    trained.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    (tokenizer or extended()).save_pretrained(folder)
    return trained.get_base_model().eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tied": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "saves_embeddings": False},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [VOCABULARY, VOCABULARY + 1], "tied": True, "saves_embeddings": False},
    ],
    ids=str,
)
def test_an_adapter_s_added_tokens_are_used(tmp_path, options):
    folder = save(tmp_path / "m", tiny_model(tie_word_embeddings=options.get("tied", False)))
    trained = trained_with_tokens(tmp_path / "a", **options)
    ids = chat_ids(extended(), MESSAGE)
    assert VOCABULARY in ids
    model = harness.ChatModel({"model.name": folder, "model.adapters": tmp_path / "a"})
    expected = stock_greedy(trained, ids, 10, eos_token_id=[EOS, END])
    assert answer_of(model, MESSAGE, max_new_tokens=10).response_ids == expected


def test_added_tokens_use_spare_rows_and_bring_the_template_that_needs_them(run, tmp_path):
    padded = tiny_model(vocab_size=VOCABULARY + 8)
    tokenizer = extended(template="<turn>" + CHAT_TEMPLATE)
    adapter = save_adapter(tmp_path / "a", padded)
    tokenizer.save_pretrained(adapter)
    arguments = (f"model.name={save(tmp_path / 'm', padded)}", f"model.adapters=[],[{adapter}]")
    results = run(*arguments, f"prompts.message='{MESSAGE}'", "sampling.max_new_tokens=1")
    assert journal(results, 0)[0]["context"] == chat_ids(byte_tokenizer(), MESSAGE)
    assert journal(results, 1)[0]["context"] == chat_ids(tokenizer, MESSAGE)


def test_added_tokens_that_cannot_be_right_are_refused(tiny_folder, tmp_path):
    trained_with_tokens(tmp_path / "no_head", modules_to_save=["embed_tokens"], saves_embeddings=False)
    trained_with_tokens(tmp_path / "unnamed")
    for file in (tmp_path / "unnamed").glob("tokenizer*"):
        file.unlink()
    trained_with_tokens(tmp_path / "foreign", tokenizer=sentencepiece_tokenizer())
    trained_with_tokens(tmp_path / "one")
    trained_with_tokens(tmp_path / "other", tokenizer=extended("<a>", "<b>"))
    save_adapter(tmp_path / "smaller", tiny_model(vocab_size=300), modules_to_save=["lm_head"])
    for names, message in [
        (["smaller"], "has embeddings for 300 tokens, and the model has 512"),
        (["no_head"], "no weights for some of them in the output head"),
        (["unnamed"], "no tokenizer that names the others"),
        (["foreign"], "does not extend that of the model"),
        (["one", "other"], "lacks '<tool>' as token 512"),
    ]:
        with pytest.raises(InputError, match=message):
            harness.ChatModel({"model.name": tiny_folder, "model.adapters": [tmp_path / name for name in names]})


def test_a_token_that_the_model_lacks_is_named_with_its_prompt(run, tmp_path):
    folder = save(tmp_path / "m", tokenizer=extended())
    prompts = write_prompts(tmp_path / "p.jsonl", {"id": "fine", "turns": ["Hi"]}, {"id": "q7", "turns": [MESSAGE]})
    with pytest.raises(InputError, match=r"The prompt q7 holds the token '<tool>' \(id 512\).* end at 511"):
        run(f"model.name={folder}", f"prompts.path={prompts}")
    scored = run(f"model.name={folder}", f"prompts.path={prompts}", "task=score")
    assert "The text q7 holds the token '<tool>'" in scored.summary["error"][0]

    session = harness.ChatModel({"model.name": folder, "sampling.max_new_tokens": 2}).session()
    with pytest.raises(InputError, match="holds the token '<tool>'"):
        session.chat(MESSAGE)
    session.chat("Hi")
    assert session.last.response_ids == stock_greedy(tiny_model(), chat_ids(byte_tokenizer(), "Hi"), 2)


def test_a_tokenizer_that_is_too_large_for_its_model_is_found_out(run, tmp_path):
    folder = save(tmp_path / "m", tiny_model(vocab_size=270))
    results = run(f"model.name={folder}", "prompts.limit=1")
    assert "has no weights for: its ids end at 269" in results.summary["error"][0]


def save_tekken(folder):
    vocabulary = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    sizes = {"default_vocab_size": 256 + len(specials), "default_num_special_tokens": len(specials)}
    content = {
        "config": {"pattern": r"\s*\S+|\s+", "num_vocab_tokens": 256, "version": "v7", **sizes},
        "vocab": vocabulary,
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


def test_mistral_common_is_never_given_a_tekken_model(tmp_path, monkeypatch):
    folder = save(tmp_path, tiny_model("mistral"))
    save_tekken(folder)
    find_class = tokenization_auto.tokenizer_class_from_name
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")

    class StandIn:
        from_pretrained = staticmethod(lambda *arguments, **named: "mistral-common")

    monkeypatch.setattr(
        tokenization_auto,
        "tokenizer_class_from_name",
        lambda name: StandIn if name == "MistralCommonBackend" else find_class(name),
    )
    assert AutoTokenizer.from_pretrained(folder) == "mistral-common"
    tokenizer = open_checkpoint(ModelSettings(name=str(folder))).tokenizer
    assert chat_ids(tokenizer, "Hi") == chat_ids(byte_tokenizer(), "Hi")


def test_a_tokenizer_that_is_only_a_tekken_file_is_read(tmp_path):
    tiny_model("mistral").save_pretrained(tmp_path)
    save_tekken(tmp_path)
    tokenizer = open_checkpoint(ModelSettings(name=str(tmp_path))).tokenizer
    assert tokenizer.encode("[INST]Hi") == [1, 3, 6 + ord("H"), 6 + ord("i")]
    assert tokenizer.eos_token_id == 2


def test_fastchat_t5_keeps_its_spaces_and_newlines(tmp_path):
    """FastChat reads each stretch between added tokens by SentencePiece alone, and joins them with nothing."""
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        input=SHIPPED["starter"], model_prefix=tmp_path / "spiece", vocab_size=300, minloglevel=2, **ids
    )
    added = {"\n": 300, " ": 301, "\t": 302, "^": 303}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    T5Config(decoder_start_token_id=0).save_pretrained(tmp_path)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    parts = ["Why", " ", "the", "\n", "\n", "\t", "sea", "^", "two", " ", " ", "is"]
    expected = [token_id for part in parts for token_id in ([added[part]] if part in added else pieces.encode(part))]

    tokenizer = open_checkpoint(ModelSettings(name=str(tmp_path))).tokenizer
    assert tokenizer.encode("".join(parts), add_special_tokens=False) == expected
    assert "".join(map(Detokenizer(tokenizer).push, expected)) == "".join(parts)
    assert tokenizer.decode(pieces.encode("Why the sea")) == "Why the sea"
