"""Asks a server what it is and what it serves, before it is sent any prompt."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from harness.errors import InputError
from harness.providers.served.client import ServerClient
from harness.providers.served.faults import ServerError
from harness.providers.served.requests import DIALECTS, Endpoint
from harness.wording import Note, listed

_MOST_NAMED = 5
_FIRST_OLLAMA_THAT_CUTS_NOTHING = (0, 12, 6)  # older ones drop the fields `truncate` and `shift`


@dataclass(frozen=True)
class ServerFacts:
    """What a server says about itself. None stands for what it does not tell."""

    kind: str | None  # a value of model.server
    version: str | None
    names: tuple[str, ...]  # of its models
    weights: str | None  # the file or repository behind the model's name
    weights_path: str | None  # the same with its folder
    context: int | None
    slots: int | None  # the requests that it works on at once


def check_server(
    client: ServerClient, endpoint: Endpoint, note: Note, swept_names: Collection[str] = ()
) -> ServerFacts:
    """Warns where the server is not what the settings say, and refuses where that would spoil the results.

    `swept_names` are all the models that the sweep asks this server for.
    """
    facts = _read_facts(client, endpoint)
    group = endpoint.group
    kind = facts.kind or endpoint.server
    if kind != endpoint.server:
        found = f"{endpoint.url} says that it is {kind}, and {group}.server is {endpoint.server}"
        if endpoint.server != "openai" or kind == "ollama":
            harm = "cut long prompts and change the sampling" if kind == "ollama" else "drop some settings"
            raise InputError(f"{found}, so it would {harm}. Use {group}.server={kind}.")
        note(f"Warning: {found}. It will add sampling defaults of its own, unless you use {group}.server={kind}.")
    version = tuple(map(int, re.findall(r"\d{1,9}", facts.version or "")[:3]))
    if kind == "ollama" and any(version) and version < _FIRST_OLLAMA_THAT_CUTS_NOTHING:  # a build from source is 0.0.0
        raise InputError(f"Ollama {facts.version} cuts a prompt that passes its context without a word. Update it.")
    if facts.names and endpoint.name not in facts.names and DIALECTS[kind].ignores_model_name:
        names = listed(facts.names[:_MOST_NAMED])
        found = f"{endpoint.url} serves {names}, and answers with that whatever {group}.name says"
        if len(swept_names) > 1:
            raise InputError(f"{found}. A sweep over {group}.name would run one model under several names.")
        note(f"Warning: {found}. The tables will call it {endpoint.name}.")
    return facts


def _read_facts(client: ServerClient, endpoint: Endpoint) -> ServerFacts:
    entries = _at(client.get("/models"), list, "data") or []
    by_name = {
        name: entry
        for entry in entries
        for name in (_at(entry, str, "id"), *(_at(entry, list, "aliases") or ()))
        if isinstance(name, str)
    }
    entry = by_name.get(endpoint.name, entries[0] if len(entries) == 1 else None)
    owners = {_at(other, str, "owned_by") for other in entries}
    kind = next((name for name, dialect in DIALECTS.items() if dialect.owner and owners == {dialect.owner}), None)

    dialect = DIALECTS[kind or endpoint.server]
    about = _first_page(client, dialect.info_paths)
    weights = path = _at(about, str, "model_path") or _at(entry, str, "root")
    size = _at(entry, int, "meta", "size")
    if weights and weights.startswith("/"):
        weights = PurePosixPath(weights).name  # its folder may differ between machines
    return ServerFacts(
        kind=kind,
        version=_at(about, str, dialect.version_field),
        names=tuple(by_name),
        weights=f"{weights} ({size:,} bytes)" if weights and size else weights,
        weights_path=path,
        context=_at(entry, int, "max_model_len") or _at(about, int, "default_generation_settings", "n_ctx"),
        slots=_at(about, int, "total_slots") or dialect.slots,
    )


def _first_page(client: ServerClient, paths: Sequence[str]) -> Any:
    for path in paths:
        with suppress(ServerError):  # a gateway may pass on nothing but /v1
            page = client.get(path, beside_v1=True)
            if page is not None:
                return page
    return None


def _at(data: object, wanted: type, *path: str) -> Any:
    """The value at a path into JSON, if it is there and has the wanted type."""
    for name in path:
        data = data.get(name) if isinstance(data, dict) else None
    return data if isinstance(data, wanted) else None
