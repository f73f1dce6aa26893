"""Fills in what the settings leave to the model: its sampling defaults, its chunks and its template.

It refuses what the model's config alone rules out, before any weights load.
"""

import importlib.util
from collections.abc import Iterator, Sequence

from harness.cache import UNBOUNDED, Recompute, Strategy
from harness.cache.paged.attention import FLASH_TAKES_NO_MASK
from harness.cache.strategies.kvpress import KVPress
from harness.cache.strategies.kvzip import KVzip
from harness.devices import unusable_gpus
from harness.engine.backends.stock import ENCODER_READS_ALL
from harness.engine.models.checkpoint import Checkpoint, PositionScheme, sampling_values
from harness.errors import InputError
from harness.files.user_code import plain_target
from harness.prompts.templates.encoding import require_encodable
from harness.prompts.templates.selection import choose_template
from harness.prompts.templates.template import Template
from harness.records import Prompt
from harness.schema import replaced
from harness.settings import RunSpec, SamplingSettings, Settings
from harness.settings.run import LEAST_AUTO_CHUNK, ChunkSize, chunk_size_on
from harness.settings.validation import validated
from harness.store.saved_run import SavedRun
from harness.wording import Note


def with_model(asked: Settings, checkpoint: Checkpoint, note: Note, runs_here: bool = True) -> RunSpec:
    """Resolves the settings by the checkpoint, and refuses what this model rules out."""
    if runs_here and asked.model.device == "auto" and unusable_gpus():
        note(f"Warning: the model runs on the CPU. {unusable_gpus()}")
    settings = RunSpec.of(asked, checkpoint.settings)
    settings = _with_chunk_size(settings, chunk_size_on(settings.model.device, settings.runner.chunk_size))
    check_fit(checkpoint, settings, runs_here)
    for warning in _unapplied(settings, checkpoint):
        note(f"Warning: {warning}")
    if "sampling" in settings.task.unused_keys:
        return settings
    return replaced(settings, sampling=_sampling(settings.sampling, checkpoint, note))


def with_saved_defaults(settings: RunSpec, saved: Sequence[SavedRun], note: Note) -> RunSpec:
    """Keeps `auto` to what was once a GPU's default, where all of a folder's runs on this device have that."""
    specs = [run.spec for run in saved if run.spec.model.device == settings.model.device]
    if {spec.runner.chunk_size for spec in specs} != {LEAST_AUTO_CHUNK}:
        return settings
    if settings.runner.chunk_size == "auto":
        note(f"Using runner.chunk_size={LEAST_AUTO_CHUNK}, as the saved runs did. For `auto`, name a new out.")
        settings = _with_chunk_size(settings, LEAST_AUTO_CHUNK)
    if settings.model.cuda_graphs == "auto" and not any(spec.model.cuda_graphs for spec in specs):
        note("Using model.cuda_graphs=false, as the saved runs did. For `auto`, which is faster, name a new out.")
        settings = replaced(settings, model=replaced(settings.model, cuda_graphs=False))
    return settings


def _with_chunk_size(settings: RunSpec, size: ChunkSize) -> RunSpec:
    return replaced(settings, runner=replaced(settings.runner, chunk_size=size))


def with_template(
    settings: RunSpec,
    checkpoint: Checkpoint,
    note: Note,
    saved_source: str | None = None,
    prompts: Sequence[Prompt] = (),
) -> tuple[RunSpec, Template]:
    """Picks the template, and settles template.history=auto by it and the prompts. A chat has none."""
    choice = choose_template(settings.template, checkpoint.tokenizer, checkpoint.settings.name, saved_source)
    if choice.note:
        note(choice.note)
    history = choice.settings.history
    if history == "auto":
        # A continuous conversation or a chat is there to keep its cache, which `render` would empty in each turn.
        has_follow_ups = settings.prompts.conversation == "separate" and any(prompt.turns[1:] for prompt in prompts)
        history = "render" if has_follow_ups and choice.template.drops_reasoning() else "append"
        if history == "render":
            note("Using template.history=render, since the template drops the reasoning of earlier turns.")
    resolved = replaced(choice.settings, history=history)
    return replaced(settings, template=resolved), choice.template


def with_schedule(settings: RunSpec, prompts: Sequence[Prompt], note: Note) -> RunSpec:
    """Settles cache.schedule=auto by the prompts. A chat has none."""
    cache = settings.cache
    schedule = getattr(cache, "schedule", None) if cache.has_built_in("schedule") else None
    if schedule not in ("auto", "before_question"):
        return settings
    have_none = (all(turn.context_end is None for turn in prompt.turns) for prompt in prompts)
    lacking = 0 if settings.task.writes_prompts else sum(have_none)
    if lacking == len(prompts):
        if schedule == "before_question":
            raise InputError(
                "cache.schedule=before_question needs prompts that have a `context` before their `question`, and "
                "these have none. Use cache.schedule=after_prompt."
            )
        schedule = "after_prompt"
    else:
        schedule = "before_question"
        if lacking:
            note(f"Warning: {lacking:,} of {len(prompts):,} prompts have no context, and are compressed at their end.")
    return replaced(settings, cache=replaced(cache, schedule=schedule))


def check_prefill_only(settings: RunSpec, prompts: Sequence[Prompt], checkpoint: Checkpoint) -> None:
    """Refuses a press that only supports prefill, where it is sure to be asked to score a later turn."""
    press = next(_prefill_only_presses(settings.cache), None)
    # `render` may start each turn on an empty cache.
    if press is None or not settings.task.answers_prompts or settings.template.history != "append":
        return
    is_before_question = settings.schedule == "before_question"
    earlier: list[str] = []
    for prompt in prompts:
        if settings.prompts.conversation != "continuous":
            earlier = []
        for place, turn in enumerate(prompt.turns):
            asks_about_first = place > 0 and turn.context_end is None and prompt.turns[0].context_end is not None
            is_compressed = not (is_before_question and asks_about_first)
            scored = turn.text[: turn.context_end] if is_before_question else turn.text
            if earlier and is_compressed and _must_score(settings, [*earlier, scored], checkpoint):
                raise InputError(
                    f"{press} only supports prefill, and the prompt {prompt.id} would have it compress a cache that "
                    "holds an earlier turn. Give it separate prompts of one turn, such as prompts=reading."
                )
            earlier.append(turn.text)


def _prefill_only_presses(strategy: Strategy) -> Iterator[str]:
    if isinstance(strategy, KVPress) and strategy._needs().is_prefill_only:
        yield plain_target(strategy.press["_target_"])
    for value in vars(strategy).values():
        if isinstance(value, Strategy):
            yield from _prefill_only_presses(value)


def _must_score(settings: RunSpec, texts: Sequence[str], checkpoint: Checkpoint) -> bool:
    """A stream within its budget is not scored. The answers are not known yet, so only the messages count."""
    if settings.budget is None:
        return settings.ratio != 0
    return sum(len(checkpoint.tokenizer.tokenize(text)) for text in texts) > settings.budget


def _unapplied(settings: Settings, checkpoint: Checkpoint) -> Iterator[str]:
    """Describes what the model's or an adapter's files ask for, and the run does not do."""
    name = checkpoint.settings.name
    uses_tokenizer = settings.task.answers_prompts and settings.template.kind in ("auto", "tokenizer")
    for adapter in checkpoint.adapters:
        if adapter.is_for_another(name):
            yield f"the adapter {adapter.name} was made for {adapter.base}, and the model is {name}."
        if uses_tokenizer and adapter.has_other_template(checkpoint.tokenizer.chat_template):
            yield (
                f"the adapter {adapter.name} comes with a chat template that is not the model's. To use it, add "
                f"template=jinja template.path={adapter.template_file}"
            )
    if getattr(checkpoint.whole_config, "auto_map", None) and not settings.model.trust_remote_code:
        yield f"{name} comes with code of its own, and runs on transformers' instead. See model.trust_remote_code."


def _sampling(asked: SamplingSettings, checkpoint: Checkpoint, note: Note) -> SamplingSettings:
    name = checkpoint.settings.name
    values = asked.model_dump(exclude_unset=True, exclude={"from_checkpoint"})
    if asked.from_checkpoint:
        values = sampling_values(checkpoint.generation, name) | values
    if "repetition_penalty" not in values:
        values["repetition_penalty"] = checkpoint.default_penalty
        if checkpoint.default_penalty != 1:
            note(f"Using sampling.repetition_penalty={checkpoint.default_penalty}, the default for T5 models.")
    try:
        return validated(SamplingSettings, values, "sampling")
    except InputError as error:
        raise InputError(f"With the generation config of {name}: {error}") from None


def check_fit(checkpoint: Checkpoint, settings: Settings, runs_here: bool) -> None:
    if checkpoint.is_encoder_decoder:
        _check_encoder_decoder(checkpoint.settings.name, settings)
    _check_positions(checkpoint, settings)
    if settings.cache.retention().needs_weights and settings.model.attention not in ("auto", "eager"):
        raise InputError(
            f"model.attention={settings.model.attention} cannot serve {settings.cache.as_override()}, which needs "
            "the attention weights or unpacks its keys.\nUse model.attention=auto or eager."
        )
    if settings.model.attention == "flash_attention_2":
        _check_flash(settings, runs_here)


def check_added_tokens(checkpoint: Checkpoint, prompts: Sequence[Prompt]) -> None:
    """Refuses a prompt that holds an added token for which the model has no embedding.

    It searches the text and tokenises nothing. Any other token that the model lacks is found when its turn starts.
    """
    added = checkpoint.tokenizer.get_added_vocab()
    lacking = {token: token_id for token, token_id in added.items() if token_id >= checkpoint.vocabulary}
    if not lacking:
        return
    for prompt in prompts:
        text = "\n".join(turn.whole for turn in prompt.turns)
        held = [token_id for token, token_id in lacking.items() if token in text]
        checkpoint.require_known(held, f"The prompt {prompt.id}")


def check_lengths(prompts: Sequence[Prompt], system: str | None) -> None:
    """Refuses a prompt that is too long to tokenise. Its first turn is tokenised with all that comes before it."""
    for prompt in prompts:
        before = len((prompt.system or "") if system is None else system)
        before += sum(len(asked.whole) + len(answer) for asked, answer in prompt.history)
        first, *later = (len(turn.whole) + len(turn.answer_prefix) for turn in prompt.turns)
        require_encodable(max([before + first, *later]), f"The prompt {prompt.id}")


def _check_encoder_decoder(name: str, settings: Settings) -> None:
    task = settings.task.kind
    if settings.task.measures_speed:
        raise InputError(
            f"task={task} times a cache that holds the context, and the encoder-decoder model {name} has none. "
            "Time it on your prompts, with task=generate."
        )
    if not settings.task.answers_prompts:
        raise InputError(
            f"task={task} cannot run on {name}: an encoder-decoder model answers a text, and does not predict it."
        )
    if getattr(settings.cache, "bits", None):
        raise InputError(f"cache.bits cannot run on the encoder-decoder model {name}, which keeps its own cache.")
    if not settings.cache.retention().is_plain:
        raise InputError(
            f"cache={settings.cache.name} cannot run on the encoder-decoder model {name}: {ENCODER_READS_ALL}.\n"
            "Use cache=full."
        )


def _check_positions(checkpoint: Checkpoint, settings: Settings) -> None:
    scheme = PositionScheme.of(checkpoint.config)
    name = checkpoint.settings.name
    cache = settings.cache
    if cache.retention().renumbers and not isinstance(cache, Recompute) and not scheme.rotary:
        choices = "cache=recompute" if scheme.alibi else "cache.positions=original or cache=recompute"
        raise InputError(
            f"cache={cache.name} with cache.positions=cache renumbers tokens, and the positions of {name} "
            f"({checkpoint.config.model_type}) are {'ALiBi biases' if scheme.alibi else 'learned or fixed'}.\n"
            f"Use {choices}."
        )
    if isinstance(cache, KVzip) and scheme.context < UNBOUNDED and not scheme.extends:
        raise InputError(
            f"cache={cache.name} repeats a context after its end, and {name} cannot go past its "
            f"{scheme.context} positions. Use another method."
        )
    if isinstance(cache, KVzip) and scheme.switch:
        raise InputError(
            f"cache={cache.name} repeats a context after its end, and {name} changes its rotary frequencies where "
            f"that passes {scheme.switch} tokens. Use another method."
        )
    if settings.runner.on_overflow == "continue" and scheme.context < UNBOUNDED and not scheme.extends:
        limit = f"has learned or fixed positions, {scheme.context} in all"
        if scheme.rescales:
            limit = f"changes its rotary frequencies past {scheme.context} positions"
        raise InputError(f"runner.on_overflow=continue cannot work: {name} {limit}. Use stop or truncate.")


def _check_flash(settings: Settings, runs_here: bool) -> None:
    cache = settings.cache
    model = settings.model
    asked = "model.attention=flash_attention_2"
    if cache.retention().budget != UNBOUNDED and not isinstance(cache, Recompute):
        raise InputError(f"{asked} cannot serve cache={cache.name}: {FLASH_TAKES_NO_MASK}.\nUse model.attention=sdpa.")
    if not runs_here:
        return
    if not model.device.startswith("cuda"):
        raise InputError(f"{asked} needs a CUDA GPU, and the device is {model.device}. Use model.attention=sdpa.")
    if model.dtype == "float32":
        raise InputError(f"{asked} needs 16 bits. Use model.dtype=bfloat16 or float16, or model.attention=sdpa.")
    if importlib.util.find_spec("flash_attn") is None:
        raise InputError(f"{asked} needs flash-attn: pip install flash-attn --no-build-isolation")
