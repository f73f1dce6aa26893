"""FastChat's templates, rendered by FastChat."""

import re
from pathlib import PurePath

from fastchat.conversation import conv_templates, get_conv_template

from harness.errors import InputError
from harness.records import Message
from harness.templates.plain import PLAIN_TEMPLATES
from harness.templates.template import History, Template
from harness.wording import suggest

# The others stand for hosted APIs and render no text.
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


def is_base_model(model_name: str, has_own_template: bool) -> bool:
    """Tells by its name whether a model was never tuned to follow a template."""
    name = PurePath(model_name).name.lower()
    is_plain_member = _HAS_BASE_MODELS.match(name) and not has_own_template
    return bool(is_plain_member or _SAYS_BASE.search(name)) and not _SAYS_TUNED.search(name)


def template_for_model(model_name: str) -> str | None:
    """Gives the template that FastChat has for this model, if the model's name begins with its family's.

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
