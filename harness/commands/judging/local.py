"""A judge that runs on our own engine, greedily and in batches."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial

from harness.cache.kv_cache import Cache
from harness.commands.chat.local import chat_rules, start_answer
from harness.commands.judging.protocol import Fault, JudgePrompt, JudgeReply, Keep
from harness.config.compose import Arguments
from harness.config.single_config import compose_chat
from harness.devices import is_out_of_memory
from harness.engine.jobs import Generation
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import open_checkpoint
from harness.errors import InputError, RunError
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.selection import require_carried
from harness.providers.local.dialogue import Dialogue
from harness.providers.local.driver import Request, Script
from harness.providers.local.scheduler import Scheduler
from harness.records import Message
from harness.runner.observer import Silence
from harness.wording import Note

_DECIDING_MODEL_KEYS = {"revision", "sha256", "dtype", "load_8bit", "adapter_revisions"}
_COMMIT_OR_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Unicode keeps this one for a program's own use.
_CUT = "\ufdd0"


class TextEncoder(Encoder):
    """Spells out the special tokens of a `guarded` text, so that an answer cannot end the judge's turn."""

    def guarded(self, text: str) -> str:
        """Marks a cut after the first character of each special token."""
        tokens = [token for token in self.special_ids if len(token) > 1 and token in text]
        if not tokens:
            return text
        return re.sub(f"(?={'|'.join(map(re.escape, tokens))})(.)", rf"\1{_CUT}", text, flags=re.DOTALL)

    def plain(self, text: str) -> list[int]:
        first, *others = text.split(_CUT)
        return super().plain(first) + [token_id for piece in others for token_id in self.continuation(piece)]


class LocalJudge:
    address_sha256: str | None = None

    def __init__(self, arguments: Arguments, note: Note) -> None:
        """Reads the model's config and tokenizer. Its weights are loaded only if a verdict is missing."""
        asked = compose_chat(arguments).settings
        try:
            checkpoint = open_checkpoint(asked.model)
        except InputError as error:
            raise InputError(f"{error}\nWithout judge.url, judge.name is taken for a local model.") from error
        self._encoder = TextEncoder(checkpoint.tokenizer, checkpoint.is_encoder_decoder)
        self._rules = chat_rules(asked, checkpoint, self._encoder, note)
        self._spec = spec = self._rules.spec
        self._note = note
        self._carries_system = self._can_carry_system()

        model = spec.model.model_dump(mode="json", include=_DECIDING_MODEL_KEYS)
        if spec.model.load_4bit:  # only where it is set, so that saved verdicts keep their judge
            model["load_4bit"] = True
        # These cover the tokenizer and the config too. A checkpoint's own code may come from another repository.
        pins = [spec.model.sha256 or spec.model.revision, *spec.model.adapter_revisions]
        has_hashes = all(_COMMIT_OR_HASH.fullmatch(pin or "") for pin in pins)
        self.is_pinned = has_hashes and not spec.model.trust_remote_code
        if not self.is_pinned:
            model |= spec.model.model_dump(mode="json", include={"name", "adapters", "trust_remote_code"})
        template = self._rules.template
        # A template that prints today's date would otherwise have every verdict asked again tomorrow.
        wording = [template.name, template.source, spec.template.kwargs, asked.template.date]
        self.identity = json.dumps(["local", model, wording, asked.sampling.max_new_tokens], sort_keys=True)

    def weights_sha256(self) -> None:
        return None

    def ask(self, prompts: Sequence[JudgePrompt], at_once: int, keep: Keep) -> None:
        cache = self._spec.cache
        try:
            model = LoadedModel(self._rules.checkpoint)
            engine = model.engine(cache, self._spec.runner.chunk_size, metered=False)
            new_cache = partial(model.backend(cache).new_cache, cache.retention())
            Scheduler(engine, ([self._script(prompt, new_cache, keep)] for prompt in prompts), Silence()).run(at_once)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Memory ran out in a batch of {at_once}. Lower runner.batch_size.") from error

    def _script(self, prompt: JudgePrompt, new_cache: Callable[[], Cache], keep: Keep) -> Script:
        shown = self._as_shown(prompt)
        dialogue = Dialogue(self._rules.new_conversation(system=shown.system), new_cache)
        context, job = start_answer(dialogue, Message(self._encoder.guarded(shown.user)), self._rules, turn=0)
        yield Request(job, shown.user, job.limit.length - len(context.ids))
        keep(prompt, self._outcome(job))

    def _outcome(self, job: Generation) -> JudgeReply | Fault:
        if job.finish_reason == "error" or job.guarded_tokens:
            return Fault("The judge's logits were not finite. Use model.dtype=float32.")
        if job.finish_reason == "overflow" and not job.response_ids:
            return Fault(
                f"The prompt is too long: it has {job.context_tokens:,} tokens, and the judge's context has "
                f"{self._rules.longest:,}."
            )
        text = job.parts.final_response if job.parts else job.response
        return JudgeReply(text, is_cut=job.finish_reason in ("length", "overflow"))

    def _can_carry_system(self) -> bool:
        try:
            require_carried(self._rules.template, "A system prompt")
        except InputError:
            return False
        return True

    def _as_shown(self, prompt: JudgePrompt) -> JudgePrompt:
        if self._carries_system or not prompt.system:
            return prompt
        self._note(f"The template {self._rules.template.name} has no system prompt, so that text opens the message.")
        return JudgePrompt("", f"{prompt.system.rstrip()}\n\n{prompt.user}")
