"""Metrics of your own. docs/metrics.md shows how to use them."""

from harness.metrics import Answer


def words(answer: Answer) -> int:
    return len(answer.response.split())


class Mentions:
    def __init__(self, word: str) -> None:
        self.word = word.casefold()

    def __call__(self, answer: Answer) -> bool:
        return self.word in answer.response.casefold()
