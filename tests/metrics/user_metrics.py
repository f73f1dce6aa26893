"""Metrics as a user would write them."""


def letters(answer):
    return len(answer.response)


class Longer:
    def __init__(self, than):
        self.than = than

    def __call__(self, answer):
        return len(answer.response) > self.than if answer.turn == 0 else None


def broken(answer):
    return 1 / 0


def wordy(answer):
    return "7"
