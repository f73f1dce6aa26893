"""LoRA adapters, through peft. They are applied beside the weights: merging would round them in 16 or 8 bits."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.hub import extract_commit_hash

from harness.engine.models.placement import execution_device
from harness.engine.models.sources import (
    ADAPTER_CONFIG,
    explained,
    find_file,
    folder_sha256,
    full_name,
    is_folder,
    raise_hidden_cause,
    reading,
)
from harness.engine.models.tokenizer import read_tokenizer
from harness.errors import InputError, require_extra
from harness.files.text import read_text
from harness.settings import ModelSettings

_PEFT = "base_model.model."
# Where each kind of class has its decoder, and its output head.
_HEADS = {
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.": "lm_head",
}

# How peft saves a whole embedding or output head.
_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|embeddings|shared|lm_head)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")


@dataclass(frozen=True)
class Adapter:
    name: str
    revision: str  # a commit on the hub, or the hash of a folder
    folder: Path
    base: str | None  # the model that it says it was made for
    template_file: Path | None
    has_tokenizer: bool
    embedding_rows: int | None  # where it holds the model's whole embeddings
    trained_tokens_end: int  # the highest id in its trainable_token_indices, plus 1

    def has_other_template(self, model_template: object) -> bool:
        return self.template_file is not None and read_text(self.template_file).strip() != str(model_template).strip()

    def is_for_another(self, model_name: str) -> bool:
        return self.base is not None and PurePath(self.base).name.lower() != PurePath(model_name).name.lower()


def locate_adapters(settings: ModelSettings) -> Iterator[Adapter]:
    names = [full_name(name) for name in settings.adapters]
    for name, revision in zip(names, settings.adapter_revisions or [None] * len(names), strict=True):
        require_extra("peft", "lora", "model.adapters")
        if names.count(name) > 1:
            raise InputError(f"model.adapters names {name} twice, which would double its effect.")
        with reading(name, revision, "adapter"):
            adapter = _locate(name, revision)
        yield adapter


def adapted_tokenizer(
    tokenizer: PreTrainedTokenizerBase, adapters: Sequence[Adapter], trusted: bool
) -> PreTrainedTokenizerBase:
    """The tokenizer of the adapter that adds tokens, or else the model's."""
    # An adapter may give a reserved token another text, which takes nothing from the model.
    renamable = tokenizer.get_added_vocab().items()
    for adapter in adapters:
        if not adapter.has_tokenizer:
            continue
        revision = None if Path(adapter.name).is_dir() else adapter.revision
        with reading(adapter.name, revision, "adapter"):
            adapter_tokenizer = read_tokenizer(adapter.name, revision, trusted)
        kept = sorted(token for token, _ in tokenizer.get_vocab().items() - renamable)
        tokenizer = _with_added_tokens(tokenizer, adapter_tokenizer, adapter.name, kept)
    return tokenizer


def vocabulary_with(adapters: Sequence[Adapter], base_vocabulary: int, tokenizer_size: int) -> int:
    """The number of tokens that the model has weights for, once its adapters are applied."""
    holders = {adapter.embedding_rows: adapter for adapter in adapters if adapter.embedding_rows}
    if len(holders) > 1:
        names = " and ".join(adapter.name for adapter in holders.values())
        raise InputError(f"The adapters {names} hold embeddings for unequally many tokens. Run them one at a time.")
    if not holders:
        return max(base_vocabulary, *(adapter.trained_tokens_end for adapter in adapters))
    rows, holder = holders.popitem()
    if rows < min(base_vocabulary, tokenizer_size):
        raise InputError(
            f"The adapter {holder.name} does not fit this model: it has embeddings for {rows} tokens, and the model "
            f"has {base_vocabulary}. Give the model that it was trained on as model.name."
        )
    if rows > base_vocabulary >= tokenizer_size and not holder.has_tokenizer:
        raise InputError(
            f"The adapter {holder.name} has embeddings for {rows} tokens where the model has {base_vocabulary}, and no "
            "tokenizer that names the others. Save the tokenizer that it was trained with in its folder."
        )
    return rows


def apply_adapters(model: PreTrainedModel, adapters: tuple[Adapter, ...], vocabulary: int) -> None:
    """Applies the adapters, whose changes add up. PeftModel.from_pretrained would place an offloaded model anew."""
    import peft

    offloaded = any(parameter.is_meta for parameter in model.parameters())
    labels = [f"adapter{number}" for number in range(len(adapters))]
    base_vocabulary = getattr(model.config.get_text_config(), "vocab_size", vocabulary)
    if vocabulary != base_vocabulary and not offloaded:
        _resize_embeddings(model, vocabulary)
    modules = [name for name, _ in model.named_modules()]  # before any adapter adds its own
    wrapped: Any = None
    for label, adapter in zip(labels, adapters, strict=True):
        with explained(f"The adapter {adapter.name}"):
            config = peft.LoraConfig.from_pretrained(str(adapter.folder))
            config.inference_mode = True
            if offloaded and (adapter.embedding_rows or _touches_weights(config)):
                raise InputError(
                    f"The adapter {adapter.name} reads or replaces the model's own weights, which are offloaded. "
                    "Merge it into the model first (peft's merge_and_unload), or do not offload."
                )
            weights = _fit_layout(modules, config, peft.load_peft_weights(str(adapter.folder), device="cpu"))
            if wrapped is None:
                wrapped = peft.PeftModel(model, config, label)
            else:
                wrapped.add_adapter(label, config)
            _give_storage(model, label)
            _load(wrapped, weights, label, adapter.name)
    with explained("These adapters together"):
        wrapped.base_model.set_adapter(labels, inference_mode=True)
    model.eval()
    if vocabulary > base_vocabulary:
        adder = max(adapters, key=lambda adapter: adapter.embedding_rows or adapter.trained_tokens_end)
        _require_filled(model, range(base_vocabulary, vocabulary), adder.name)


def _locate(name: str, asked: str | None) -> Adapter:
    in_folder = is_folder(name, "model.adapters")
    config_file = find_file(name, ADAPTER_CONFIG, None if in_folder else asked)
    if config_file is None:
        if not in_folder:
            raise_hidden_cause(name, ADAPTER_CONFIG, asked)
        raise InputError(f"{name} holds no {ADAPTER_CONFIG}, so it is not an adapter.")
    revision = folder_sha256(Path(name)) if in_folder else str(extract_commit_hash(config_file, None))
    if in_folder and asked not in (None, revision):
        raise InputError(
            f"The adapter in {name} has changed: its files no longer have the hash in model.adapter_revisions.\n"
            "Give the original by model.adapters=FOLDER, or run this one into a new out with "
            "model.adapter_revisions=null."
        )
    pinned = None if in_folder else revision
    weights = next(filter(None, (find_file(name, file, pinned) for file in _WEIGHT_FILES)), None)
    if weights is None:
        raise InputError(f"The adapter {name} has no {_WEIGHT_FILES[0]}.")
    config = json.loads(Path(config_file).read_bytes())
    if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
        kind = "activated LoRA" if config.get("peft_type") == "LORA" else config.get("peft_type")
        raise InputError(f"The adapter {name} is of the type {kind}, and model.adapters takes plain LoRA.")
    template = find_file(name, "chat_template.jinja", pinned)
    trained = config.get("trainable_token_indices") or []
    by_layer = trained.values() if isinstance(trained, dict) else [trained]
    return Adapter(
        name=name,
        revision=revision,
        folder=Path(config_file).parent,
        base=config.get("base_model_name_or_path") or None,
        template_file=Path(template) if template else None,
        has_tokenizer=any(find_file(name, file, pinned) for file in _TOKENIZER_FILES),
        embedding_rows=_embedding_rows(Path(weights)),
        trained_tokens_end=1 + max((token_id for ids in by_layer for token_id in ids), default=-1),
    )


def _embedding_rows(weights_file: Path) -> int | None:
    """The number of tokens in the embeddings that an adapter's file holds, or None if it holds none."""
    if weights_file.suffix == ".bin":
        shapes = {key: tensor.shape for key, tensor in torch.load(weights_file, "meta", weights_only=True).items()}
    else:
        with safe_open(weights_file, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    return max((shape[0] for key, shape in shapes.items() if _EMBEDDING.search(key)), default=None)


def _with_added_tokens(
    current: PreTrainedTokenizerBase, adapter_tokenizer: PreTrainedTokenizerBase, adapter: str, kept: Sequence[str]
) -> PreTrainedTokenizerBase:
    """Takes the adapter's tokenizer if it has tokens that `current` lacks. The `kept` tokens must keep their ids."""
    known = current.get_vocab()
    adapter_ids = adapter_tokenizer.get_vocab()
    added = [token for token, token_id in adapter_ids.items() if known.get(token) != token_id]
    if not added:
        return current
    lost = next((token for token in kept if adapter_ids.get(token) != known[token]), None)
    if lost is not None:
        raise InputError(
            f"The tokenizer of the adapter {adapter} does not extend that of the model and of any adapter before it: "
            f"it lacks {lost!r} as token {known[lost]}. Give the model that it was trained on as model.name, alone."
        )
    if not any(token in str(adapter_tokenizer.chat_template or "") for token in added):
        adapter_tokenizer.chat_template = current.chat_template
    return adapter_tokenizer


def _resize_embeddings(model: PreTrainedModel, rows: int) -> None:
    """Makes room for an adapter's tokens. New rows are NaN, so that `_require_filled` finds any that stay unset."""
    before = model.config.get_text_config().vocab_size
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.get_parameter("weight")[before:] = torch.nan


@torch.no_grad()
def _require_filled(model: PreTrainedModel, new_ids: range, adapter: str) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    embedded = embedding(torch.tensor([new_ids], device=execution_device(embedding)))
    logits = head(torch.ones_like(embedded[:, :1], device=execution_device(head)))
    for part, values in (("embeddings", embedded), ("output head", logits)):
        if values.isnan().any():
            raise InputError(
                f"The adapter {adapter} adds tokens, and has no weights for some of them in the {part}, which would "
                "be random. Save it with save_embedding_layers=True, or with both layers in modules_to_save."
            )


def _touches_weights(config: Any) -> bool:
    replaces = (
        config.modules_to_save or config.trainable_token_indices or config.target_parameters or config.bias != "none"
    )
    return bool(replaces or config.use_dora or config.init_lora_weights not in (True, False, "gaussian"))


def _give_storage(model: PreTrainedModel, label: str) -> None:
    """Allocates the adapter's weights. Beside an offloaded layer peft does not, and loading would then do nothing."""
    for name, parameter in list(model.named_parameters()):
        if parameter.is_meta and label in name.split("."):
            layer = model.get_submodule(name.rpartition(".lora_")[0])
            owner, _, leaf = name.rpartition(".")
            storage = torch.empty_like(parameter, device=execution_device(layer))
            setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(storage, requires_grad=False))


def _load(wrapped: Any, weights: dict[str, torch.Tensor], label: str, name: str) -> None:
    from peft import set_peft_model_state_dict

    misfit = f"The adapter {name} does not fit this model"
    advice = "Give the model that it was trained on as model.name."
    try:
        report: Any = set_peft_model_state_dict(wrapped, weights, label)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        if "embed" in str(error):
            advice += " If it added tokens, save it with save_embedding_layers=True."
        raise InputError(f"{misfit}: its weights have other shapes. {advice}") from error
    missing = [key for key in report.missing_keys if label in key.split(".") and ".lora_" in key]
    if missing:
        raise InputError(f"{misfit}: it lacks {len(missing)} weights, such as {missing[0]}. {advice}")
    spare = report.unexpected_keys
    if spare:
        raise InputError(f"{misfit}: {len(spare)} of its weights have no place, such as {spare[0]}. {advice}")


def _fit_layout(modules: list[str], config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the targets in peft's `config` after the model's `modules`, and returns the renamed weights.

    A model for images and text has a class for both and often one for text alone, and either may have been trained.
    Weights outside the text layers are left out, since no text passes through them.
    """
    model_path = _decoder_path(modules)
    trained_path = _decoder_path([key.removeprefix(_PEFT) for key in weights])
    if model_path is None or trained_path is None or model_path == trained_path:
        return weights
    trained_names = {name: _moved(name, model_path, trained_path) for name in modules}
    _retarget(config, {name: trained for name, trained in trained_names.items() if trained}, trained_path)
    moved = {key: _moved(key.removeprefix(_PEFT), trained_path, model_path) for key in weights}
    return {_PEFT + name: weights[key] for key, name in moved.items() if name}


def _decoder_path(names: list[str]) -> str | None:
    return next((path for path in _HEADS if any(name.startswith(f"{path}layers.") for name in names)), None)


def _moved(name: str, source: str, target: str) -> str | None:
    """A name under the other layout, or None if it is not in the text layers."""
    if name.startswith(source):
        return target + name.removeprefix(source)
    if name.startswith(_HEADS[source]):
        return _HEADS[target] + name.removeprefix(_HEADS[source])
    return None


def _retarget(config: Any, trained_names: dict[str, str], trained_path: str) -> None:
    """Replaces each of the config's patterns by the modules that it matched in training."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    targets = {name: old for name, old in trained_names.items() if check_target_module_exists(config, old)}
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, field)
        matches = {name: get_pattern_key(patterns, old) for name, old in targets.items()}
        setattr(config, field, patterns | {name: patterns[key] for name, key in matches.items() if key in patterns})
    config.target_modules = set(targets)
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None
    # peft matches these by the ends of their names.
    for field in ("modules_to_save", "target_parameters"):
        names = getattr(config, field)
        if names:
            setattr(config, field, [name.removeprefix(trained_path).rpartition("language_model.")[2] for name in names])
