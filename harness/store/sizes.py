"""Estimates the disk that a sweep's folder will take, with its tables. `benchmarks/large_study.py` checks it."""

from harness.content import Text, TokenIds

# Bytes, as measured on that benchmark. English prose packs a little better.
_PACKED_CHARACTER = 0.48
_PACKED_ID = 1.7
_INLINE_ID = 5.0
_FILE = 2048  # half a block is lost to each
_TURN = 2600  # in the journal and the tables, without its prompt and tokens
_HELD = 1070  # which tokens a cache kept
_ANSWER_TOKEN = 109
_COMPARED_TURN = 370
_COMPARED_TOKEN = 69
_CSV_PROMPT = 650
_RUN = 30_000
_REPORT = 3_000_000
# Lower bounds, for any model and prompts. A long prompt is compressed in at least two places, less a margin.
_LEAST_TURN = 1000
_LEAST_CSV_PROMPT = 600
LEAST_PACKED_COPIES = 1.6


def folder_bytes(
    *, prompts: int, characters: int, tokens: int, runs: int, turns: int, answer_tokens: int, compared_runs: int
) -> int:
    """`prompts` counts the distinct messages, and `characters` and `tokens` are their totals.

    `turns` and `answer_tokens` are totals over all the runs. Count a scored token as an answer's.
    """
    characters_each = characters / max(1, prompts)
    tokens_each = tokens / max(1, prompts)
    size = characters * _PACKED_CHARACTER  # turns.parquet
    if characters_each > Text.most_inline:
        size += 2 * characters * _PACKED_CHARACTER + prompts * _FILE + turns * _CSV_PROMPT  # prompts/ and contexts/
    else:
        size += characters + turns * characters_each * 2  # prompts/, the journal and turns.csv
    if tokens_each > TokenIds.most_inline:
        size += tokens * _PACKED_ID + prompts * _FILE
    else:
        size += turns * tokens_each * _INLINE_ID
    size += runs * _RUN + turns * _TURN + answer_tokens * _ANSWER_TOKEN
    size += compared_runs / max(1, runs) * (turns * (_HELD + _COMPARED_TURN) + answer_tokens * _COMPARED_TOKEN)
    return round(size + _REPORT)


def least_turn_bytes(characters: int) -> int:
    """What a turn with such a prompt takes even if its answer is empty."""
    return _LEAST_TURN + (2 * characters if characters <= Text.most_inline else _LEAST_CSV_PROMPT)
