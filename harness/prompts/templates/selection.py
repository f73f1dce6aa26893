"""Picks the template that the settings ask for, and checks that it can do what they ask."""

import datetime
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from fastchat.conversation import conv_templates, get_conv_template

from harness.errors import InputError
from harness.files.text import MOST_SETTINGS_BYTES, pinned_sha256, read_text, text_sha256
from harness.prompts.templates.jinja import jinja_template, prints_date
from harness.prompts.templates.template import MARKER, PLAIN_TEMPLATES, SERVER_TEMPLATE, History, Template
from harness.records import Message
from harness.settings import TemplateSettings
from harness.wording import listed, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# FastChat's other templates stand for hosted APIs and render no text.
NAMES: tuple[str, ...] = tuple(name for name, template in conv_templates.items() if template.sep_style is not None)
# What FastChat hands to models that it has no template for.
_FALLBACKS = ("one_shot", "zero_shot")
# This family was trained on `one_shot`.
_TRAINED_ON_A_FALLBACK = "fastchat-t5"
# FastChat gives these families' chat templates to their base models too, whose names say nothing of tuning.
_HAS_BASE_MODELS = re.compile(
    r"llama-?2|codellama|tinyllama|mistral|mixtral|qwen|falcon|baichuan|internlm|aquila|stablelm|xgen|deepseek|yuan"
    r"|redpajama|rwkv|tigerbot"
)
_SAYS_TUNED = re.compile(r"chat|inst|tuned|sft|dpo|rlhf|raven|orca|hermes|dolphin|zephyr|(?<![a-z])it(?![a-z])")
# Up to 2.5, Qwen's base models have no suffix, and yet come with a chat template.
_SAYS_BASE = re.compile(r"(?<![a-z])base(?![a-z])|^qwen(1\.5|2|2\.5)-(coder-|math-)?[\d.]+b$")


@dataclass(frozen=True)
class TemplateChoice:
    template: Template
    settings: TemplateSettings  # with `auto` and the date resolved
    note: str | None


def choose_template(
    settings: TemplateSettings,
    tokenizer: "PreTrainedTokenizerBase | None",
    model_name: str,
    saved_source: str | None = None,
) -> TemplateChoice:
    """`saved_source` stands in for the Jinja text of the file or tokenizer."""
    note = None
    if settings.kind == "auto" and tokenizer is not None:
        settings, note = _resolve_auto(settings, tokenizer, model_name)
    source = saved_source or _jinja_source(settings, tokenizer, model_name)
    if source is not None and settings.path is not None:
        sha256 = pinned_sha256(text_sha256(source), settings.sha256, "template.sha256", settings.path)
        settings = settings.model_copy(update={"sha256": sha256})
    if source is None and settings.kwargs:
        raise InputError(f"template.kwargs needs a Jinja template, and the tokenizer of {model_name} has none.")
    date = settings.date or datetime.date.today().isoformat()
    settings = settings.model_copy(update={"date": date if source is not None and prints_date(source) else None})

    if source is not None:
        template = jinja_template(source, settings, tokenizer)
    elif settings.name is not None:
        template = fastchat_template(settings.name)
    else:
        template = PLAIN_TEMPLATES[settings.kind]
    require_carried(template, settings.system)
    return TemplateChoice(template, settings, note)


def choose_served_template(settings: TemplateSettings, saved_source: str | None = None) -> TemplateChoice:
    """Picks the template of a model on a server. Under `auto`, the server applies its own."""
    if settings.kind == "tokenizer" or settings.variant is not None:
        asked = "template=tokenizer" if settings.kind == "tokenizer" else "template.variant"
        raise InputError(
            f"{asked} needs the model's tokenizer, and a server shows none. "
            "Use template=auto for the server's own template, or template=jinja template.path=FILE."
        )
    if settings.kind == "auto":
        return TemplateChoice(SERVER_TEMPLATE, settings.model_copy(update={"date": None}), None)
    return choose_template(settings, None, "the served model", saved_source)


def require_carried(template: Template, system: str | None, advice: str = "Drop template.system") -> None:
    if MARKER not in template.render(None, [], Message(MARKER)):
        raise InputError(f"The template {template.name} leaves out the user's message. It must print `messages`.")
    if not system:
        return
    refusal = f"The template {template.name} cannot carry a system prompt. {advice} or use another."
    try:
        carried = MARKER in template.render(MARKER, [], Message("Hello"))
    except InputError as error:
        raise InputError(f"{refusal}\n{error}") from error
    if not carried:
        raise InputError(refusal)


def fastchat_template(name: str) -> Template:
    if name not in NAMES:
        problem = "is for a hosted API and renders no text" if name in conv_templates else "is not in FastChat"
        raise InputError(f"template.name={name} {problem}. {suggest(name, NAMES)}")

    def render(system: str | None, history: History, message: Message) -> str:
        conversation = get_conv_template(name)
        user, assistant = conversation.roles[:2]
        if system is not None:
            conversation.set_system_message(system)
        for asked, answer in (*history, (message, None)):
            conversation.append_message(user, asked.whole)
            conversation.append_message(assistant, answer)
        return str(conversation.get_prompt())

    stops = conv_templates[name].stop_str or ()
    return Template(
        f"fastchat:{name}" if name in PLAIN_TEMPLATES else name,
        render,
        stop_strings=(stops,) if isinstance(stops, str) else tuple(stops),
        stop_token_ids=tuple(conv_templates[name].stop_token_ids or ()),
        strips_answers=name != "raw",
    )


def _resolve_auto(
    settings: TemplateSettings, tokenizer: "PreTrainedTokenizerBase", model_name: str
) -> tuple[TemplateSettings, str]:
    if tokenizer.chat_template or settings.variant is not None:
        note = f"Using the tokenizer's chat template for {model_name}."
        if _is_base_model(model_name, has_own_template=True):
            note = (
                f"Warning: {model_name} has the name of a base model, and its tokenizer's chat template is used. "
                "Add template=raw for plain prompts, or template=tokenizer to keep it."
            )
        return settings.model_copy(update={"kind": "tokenizer"}), note
    name = _template_for_model(model_name)
    if name is None:
        note = (
            f"Warning: neither the tokenizer nor FastChat has a template for {model_name}, so prompts go in raw. "
            "If it is a chat model, choose one: template=fastchat template.name=NAME, for example."
        )
    elif _is_base_model(model_name, has_own_template=False):
        note = (
            f"Warning: {model_name} has no chat template and the name of a base model, so prompts go in raw. "
            f"If it is a chat model, add template=fastchat template.name={name}"
        )
    else:
        note = f"Using FastChat's template {name} for {model_name}."
        return settings.model_copy(update={"kind": "fastchat", "name": name}), note
    return settings.model_copy(update={"kind": "raw"}), note


def _is_base_model(model_name: str, has_own_template: bool) -> bool:
    """Tells by its name whether a model was never tuned to follow a template."""
    name = PurePath(model_name).name.lower()
    is_plain_member = _HAS_BASE_MODELS.match(name) and not has_own_template
    return bool(is_plain_member or _SAYS_BASE.search(name)) and not _SAYS_TUNED.search(name)


def _template_for_model(model_name: str) -> str | None:
    """FastChat's template for this model, if the model's name begins with its family's.

    FastChat matches anywhere in a path, and so finds MPT in `MagicPrompt` and Vicuna in `my-vicuna-test`.
    """
    # Imported here because it takes seconds.
    from fastchat.model.model_adapter import PeftModelAdapter, get_model_adapter

    name = PurePath(model_name).name
    adapter = get_model_adapter(name)
    if isinstance(adapter, PeftModelAdapter) or adapter.match(name[1:]):
        return None
    found = adapter.get_default_conv_template(name).name
    is_trained_on_it = found not in _FALLBACKS or name.lower().startswith(_TRAINED_ON_A_FALLBACK)
    return str(found) if found in NAMES and is_trained_on_it else None


def _jinja_source(
    settings: TemplateSettings, tokenizer: "PreTrainedTokenizerBase | None", model_name: str
) -> str | None:
    if settings.path is not None:
        source = read_text(Path(settings.path).expanduser(), MOST_SETTINGS_BYTES)
        if not source.strip():
            raise InputError(f"The template file {settings.path} is empty.")
        return source
    if settings.kind != "tokenizer" or tokenizer is None:
        return None
    if not tokenizer.chat_template:
        raise InputError(f"The tokenizer of {model_name} has no chat template. Use template=auto, or name another.")
    sources = tokenizer.chat_template
    by_name: dict[str, str] = sources if isinstance(sources, dict) else {"default": sources}
    name = settings.variant or "default"
    if name not in by_name:
        choices = listed([f"template.variant={other}" for other in sorted(by_name)], "or")
        raise InputError(f"The tokenizer of {model_name} has no chat template named {name}. Choose {choices}.")
    return by_name[name]
