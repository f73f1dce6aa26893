from harness.cache import Scored


class OwnKeys(Scored):
    """It has two keys whose names the harness took later."""

    ratio: float = 2.5
    schedule: str = "linear"

    def score(self, held):
        power = {"linear": 1, "square": 2}[self.schedule]
        return held.keys.norm(dim=-1) * self.ratio + (held.positions / held.position) ** power
