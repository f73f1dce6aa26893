"""The keys to the page's marks. Each lists only the marks that stand beside it."""

import re
from collections.abc import Iterable

from harness.analysis.run_state import EVICTED_NOTHING, WITHIN_ROUNDING
from harness.views.answers import Answer
from harness.views.display import BUSY_MACHINE, TELLS_NOTHING, DisplayTable

Key = list[tuple[str, str]]  # each mark, and what it means

# A pattern that finds the remark, the remark as the key shows it, and its meaning.
_REMARKS = (
    (
        TELLS_NOTHING,
        TELLS_NOTHING,
        "Nothing was evicted or quantised in the tokens compared, so the cache went untested.",
    ),
    (EVICTED_NOTHING, EVICTED_NOTHING, "The cache never removed a token, so its figures do not test its limit."),
    (WITHIN_ROUNDING, WITHIN_ROUNDING, "Its KL is under twice what rounding alone gives, so that does not rank it."),
    (BUSY_MACHINE, BUSY_MACHINE, "Other processes took its cores or its GPU, so its times may be too long."),
    (
        r"batch \d+",
        "batch N",
        "The most conversations that it decoded at once. Times of unlike batches do not compare.",
    ),
    (r"completed [\d,]+ of .*", "completed N of M", "The other turns failed or did not fit, so its figures lack them."),
    ("overflow", "overflow", "The model's context was full before the end."),
    (r"(stopped|failed|running|not started).*", "stopped, failed, running, not started", "The run is unfinished."),
)
_CUT = ("[... cut ...]", "The middle of a long text, with a hash of the whole. The command show prints all of it.")
ANSWER_WORDS = {
    "right": "It matches the right answer.",
    "wrong": "It does not match the right answer.",
    "unanswered": "No single answer could be taken from the text, which counts as wrong.",
    "taken as": "The answer that was taken from the text.",
    "eos": "The model ended its answer.",
    "stop": "A stop string or token ended the answer.",
    "length": "The limit on new tokens cut the answer short.",
    "overflow": "The model's context was full.",
    "error": "The turn failed.",
    "content_filter": "The server's filter ended the answer.",
}


def table_key(table: DisplayTable) -> Key:
    names = [entry for row in table.rows for entry in row[: len(table.names)]]
    figures = [entry for row in table.rows for entry in row[len(table.names) :]]
    remarks = {remark for entry in (*names, *figures) for remark in entry.below.split(" · ")}
    key = []
    if any(" to " in entry.below for entry in figures):
        key.append(("A to B", "The 95% interval of the figure above it."))
    if any(entry.is_best for entry in figures):
        key.append(("Bold", "The best figure of its column."))
    if not all(entry.text for entry in figures):
        key.append(("Empty", "The figure does not apply to this row, or was not measured for it."))
    if "told apart" in table.headings:
        key.append(("told apart", "Whether the data show a difference from the setting that the caption names."))
    run_id = next((run_id for run_id in table.run_ids if run_id in remarks), None)
    if run_id:
        key.append((run_id, "A run's id, which names its folder in runs/ and its rows in the CSV files."))
    if any(re.search(r"\(removed \d+%\)", entry.text) for entry in names):
        key.append(("removed N%", "The share of the cache that it really removed, where no cache.ratio says so."))
    for pattern, remark, meaning in _REMARKS:
        if any(re.fullmatch(pattern, found) for found in remarks):
            key.append((remark, meaning))
    return key


def answers_key(answers: Iterable[Answer], has_cuts: bool) -> Key:
    """Explains the words below an answer."""
    words = {word for answer in answers for word in (answer.mark or "", *answer.facts.split(" · "))}
    if any(word.startswith("taken as ") for word in words):
        words.add("taken as")
    key = [(word, meaning) for word, meaning in ANSWER_WORDS.items() if word in words]
    return [*key, _CUT] if has_cuts else key
