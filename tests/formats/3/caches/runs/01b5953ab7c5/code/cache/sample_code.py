from transformers import LogitsProcessor

from harness.cache import Scored


class LongValues(Scored):
    def score(self, held):
        return held.values.norm(dim=-1) + held.positions / 100


class Flatter(LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores / 2


def letters(answer):
    return len(answer.response)
