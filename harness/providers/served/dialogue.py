"""The rules of a turn on a server: the request that it makes, and what its reply means. Runs and chats share them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from harness.errors import InputError
from harness.prompts.templates.template import SERVER_TEMPLATE, History, Template, as_messages, closing_tag
from harness.providers.served.replies import FILTERED, Chunk, Reply
from harness.providers.served.requests import (
    Endpoint,
    ServerRequest,
    Session,
    require_not_replaced,
    require_supported,
    sampling_fields,
    sampling_warnings,
    turn_seed,
)
from harness.reasoning import ResponseParts, ends_inside_reasoning, split_at_tags
from harness.records import UNMEASURED, FinishReason, Measures, Message, TurnKey
from harness.runner.driver import answer_start
from harness.settings import RunSpec

_OPENING = "<think>"
_CLOSING = "</think>"


@dataclass(frozen=True)
class ServedAnswer:
    response: str
    parts: ResponseParts
    finish_reason: FinishReason


class ResponsePieces:
    """Spells a reply as one text. Reasoning that the server sends apart goes between think tags."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def add(self, chunk: Chunk | Reply) -> str:
        piece = ""
        if chunk.reasoning:
            piece = chunk.reasoning if self._is_reasoning else _OPENING + chunk.reasoning
            self._is_reasoning = True
        if chunk.text:
            piece += _CLOSING + chunk.text if self._is_reasoning else chunk.text
            self._is_reasoning = False
        return piece


class ServedRules:
    """Makes a turn's request and reads its reply. Settings that the server would drop are refused at once."""

    def __init__(self, spec: RunSpec, template: Template) -> None:
        self.spec = spec
        self.template = template
        self.endpoint = Endpoint.of(spec.model)
        self._server = self.endpoint.server
        self._dialect = self.endpoint.dialect
        self._limit = self.endpoint.limit(spec.sampling.max_new_tokens)
        stops = (*template.stop_strings, *spec.sampling.stop, closing_tag(template))
        self._stops = list(dict.fromkeys(filter(None, stops)))
        require_supported(spec.sampling, self._server)
        require_not_replaced(spec.sampling, self.endpoint)
        self._require_template()

    def request(
        self, system: str | None, history: History, message: Message, key: TurnKey, session: Session
    ) -> ServerRequest:
        """`system` is the prompt's own, which template.system replaces. Reasoning is taken out of the `history`."""
        spec = self.spec
        if spec.template.system is not None or not system:
            system = spec.template.system
        tags = self.template.reasoning_tags
        history = [
            (asked, self.template.remembered(split_at_tags(answer, tags=tags)[1], "")) for asked, answer in history
        ]
        if self.template is SERVER_TEMPLATE:
            content = self._chat_fields(system, history, message)
        else:
            rendered = self.template.render(system, history, message)
            content = {"prompt": rendered + self.template.spaced_prefix(rendered, message.answer_prefix)}
        if self.template.stop_token_ids and self._dialect.takes_stop_tokens:
            content["stop_token_ids"] = list(self.template.stop_token_ids)
        sampling = sampling_fields(spec.sampling, self._server)
        seed = turn_seed(spec.seed, key)
        return self.endpoint.request(
            content, sampling, spec.sampling.max_new_tokens, session, seed=seed, stops=self._stops
        )

    def answer(self, message: Message, reply: Reply, context: int | None) -> ServedAnswer:
        """`context` is the server's, in tokens, if it tells."""
        response = ResponsePieces().add(reply)
        reasoning, final = split_at_tags(response, self._opens_reasoning(message), self.template.reasoning_tags)
        reasoning_tokens = reply.reasoning_tokens
        if reasoning is None and reasoning_tokens is None:
            reasoning_tokens = 0
        elif reasoning and not reasoning_tokens:
            reasoning_tokens = None  # there is reasoning, and the server did not count it
        return ServedAnswer(response, ResponseParts(reasoning, final, reasoning_tokens), self._finish(reply, context))

    def surprises(self, reply: Reply) -> Iterator[str]:
        """Yields the warnings about a reply."""
        server = f"Warning: {self.spec.model.url}"
        if reply.finish_reason == FILTERED:
            yield f"{server} ended an answer by its content filter. What came before counts as the model's answer."
            return
        if not (reply.text.strip() or reply.reasoning):
            yield f"{server} finished an answer that is empty. It counts as the model's answer."
        if self._limit and (reply.completion_tokens or 0) > self._limit > 0:
            yield f"{server} gave more tokens than the limit of {self._limit}, so it may ignore other settings."
        if any(string in reply.text for string in self._stops):
            yield f"{server} wrote a stop string into an answer, so it may ignore other settings too."
        if reply.completion_tokens is None:
            yield f"{server} does not count tokens, so the counts and rates stay empty."

    def warnings(self) -> Iterator[str]:
        """Yields the warnings about the settings."""
        yield from sampling_warnings(self.spec.sampling, self.endpoint)
        if self.template.stop_token_ids and not self._dialect.takes_stop_tokens:
            yield (
                f"Warning: model.server={self._server} takes no stop tokens, so only the stop strings of the "
                f"template {self.template.name} and the model's own end token end an answer."
            )
        if self.template is SERVER_TEMPLATE and self.spec.template.kwargs:
            yield "Warning: template.kwargs goes to the server, which does not tell whether its template reads them."

    def _opens_reasoning(self, message: Message) -> bool:
        """Tells whether the prompt ends inside the reasoning. What a server's own template writes is unknown."""
        if self.template is SERVER_TEMPLATE:
            start = message.answer_prefix
        else:
            start = answer_start(self.template.header(), message)
        return ends_inside_reasoning(start, self.template.reasoning_tags)

    def _require_template(self) -> None:
        server = f"model.server={self._server}"
        template = self.template
        dialect = self._dialect
        if template is not SERVER_TEMPLATE and not dialect.takes_text:
            raise InputError(
                f"{server} would put the text of the template {template.name} inside the model's own template. "
                "Use template=auto."
            )
        if template is SERVER_TEMPLATE and self.spec.template.kwargs and not dialect.takes_template_variables:
            raise InputError(f"{server} would drop template.kwargs. Leave them out, or use template=jinja.")
        if template.stop_token_ids and not (dialect.takes_stop_tokens or self._stops):
            raise InputError(
                f"The template {template.name} ends an answer at token ids, which {server} would drop. "
                "Give their text by sampling.stop, or use template=auto."
            )
        if self._stops and "stop" in self.endpoint.own_fields:
            raise InputError(f"model.fields.stop would drop the stop strings of the template {template.name}.")
        if len(self._stops) > dialect.most_stops:
            raise InputError(
                f"{server} takes {dialect.most_stops} stop strings, and sampling.stop and the template have "
                f"{len(self._stops)}."
            )

    def _chat_fields(self, system: str | None, history: History, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"messages": as_messages(system, history, message)}
        if self.spec.template.kwargs:
            fields["chat_template_kwargs"] = self.spec.template.kwargs
        if message.answer_prefix:
            if not self._dialect.continues_messages:
                raise InputError(
                    f"The prompts have an answer prefix, which model.server={self._server} cannot be relied on to go "
                    "on from. Name a template, such as template=jinja, and the prefix is sent in its text."
                )
            fields["messages"].append({"role": "assistant", "content": message.answer_prefix})
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        return fields

    def _finish(self, reply: Reply, context: int | None) -> FinishReason:
        if reply.finish_reason == FILTERED:
            return "content_filter"
        if reply.finish_reason != "length":
            # The API has one word for an end token and a stop string.
            return "stop" if self._stops else "eos"
        if reply.completion_tokens is None or 0 < (self._limit or 0) <= reply.completion_tokens:
            return "length"
        if context is None or reply.prompt_tokens is None:
            return "overflow" if self._dialect.hides_context else "length"
        return "overflow" if reply.prompt_tokens + reply.completion_tokens >= context - 1 else "length"


def overflow_warning(context: int | None) -> str:
    size = f" of {context:,} tokens" if context else ""
    return f"Warning: an answer ends at the server's context{size}, as overflow."


def served_measures(reply: Reply, share_s: float | None = None, at_once: float | None = None) -> Measures:
    return replace(
        UNMEASURED,
        prefill_tokens=reply.prompt_tokens,
        shared_prefill_tokens=reply.cached_tokens,
        ttft_s=reply.ttft_s,
        latency_s=reply.latency_s,
        decode_tokens_per_s=reply.decode_tokens_per_s,
        batch_size=at_once,
        step_share_s=share_s,
    )
