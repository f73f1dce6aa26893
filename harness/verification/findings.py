"""What a check of a saved run's figures can find."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flaw:
    """A saved figure is wrong, which makes its run different."""

    where: str


@dataclass(frozen=True)
class Rounding:
    """A saved figure differs by no more than rounding explains."""

    where: str
    gap: float


@dataclass(frozen=True)
class Unchecked:
    """Saved figures that this rerun can neither confirm nor refute."""

    what: str


Finding = Flaw | Rounding | Unchecked
