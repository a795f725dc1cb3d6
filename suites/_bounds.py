"""The bounds on bytes, as formulas in the number of ranks. Nothing here needs a process.

An allowance that grew with the padding would soon hide a whole extra copy of the shards. So the
allowances are fixed, and the layers are made wide enough for all legal padding to fit in them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from fsdp_conformance.harness import Granularity
from fsdp_conformance.models.stack import SAVED

ALIGNMENT = 8
"""A rank's piece of a parameter may be padded to a multiple of this many elements."""
SHARE_SLACK = 1.0625
"""How far padding and uneven cuts may take a rank beyond an equal share of a large model."""
WIRE_SLACK = 0.03
"""The part of the model's bytes that a step may move for padding, flags and norms."""
LAYER_SLACK = 0.03
"""The part of a unit that each layer may hold for padding, if that is at most 1/8 of a share."""

DEPTHS = (6, 12)
"""The smaller is deep enough for every prefetch and pending reduction to be in flight."""
RESTING, WORKING = 2, 8
"""The units to spare: for lasting buffers, and for what is gathered and being reduced as well."""
MOST_SHARES, MOST_WHOLES = 4, 3
"""The most copies of a layer that any clause allows for."""
SHARES_IN_BACKWARD = 2
"""Those of the parameters and of the gradients."""


def padding(width: int, ranks: int) -> float:
    """By what part the largest legal share of a square linear layer exceeds an equal one.

    Cutting by rows pads the most. Each parameter may also have one element as a flag.
    """
    rows = math.ceil(width / ranks)
    pieces = (math.ceil(each / ALIGNMENT) * ALIGNMENT + 1 for each in (rows * width, rows))
    return sum(pieces) * ranks / (width * (width + 1)) - 1


def _narrowest(least: int, fits: Callable[[int], bool]) -> int:
    return next(filter(fits, count(least)))


def width_to_divide(ranks: int) -> int:
    return _narrowest(95, lambda width: 1 + padding(width, ranks) <= SHARE_SLACK)


def width_to_send(ranks: int) -> int:
    """The padding travels with each of two gathers."""
    return _narrowest(127, lambda width: 2 * padding(width, ranks) <= WIRE_SLACK)


@dataclass(frozen=True)
class Sizes:
    """A stack of square layers in fp32, its input, and what a rank may hold of them."""

    width: int
    rows: int
    ranks: int
    """Those that a layer is divided among."""
    granularity: Granularity

    @classmethod
    def fit(
        cls, ranks: int, granularity: Granularity, *, wide_batch: bool, gathered: bool
    ) -> Sizes:
        """The smallest that can tell one copy more. `gathered` is for bounds on whole copies."""

        def sizes(width: int) -> Sizes:
            return cls(width, width if wide_batch else 1, ranks, granularity)

        def fits(width: int) -> bool:
            each, padded = sizes(width), padding(width, ranks)
            if gathered and not (
                padded * (each.unit + 2 * each.share) <= each.slack(wholes=1)
                and MOST_WHOLES * each.rounding(each.unit) <= each.unit * 3 / 4
            ):
                return False
            # Backward frees the activations, so that another share could take their allowance.
            in_backward = each.layer(SHARES_IN_BACKWARD, saved=SAVED)
            if not wide_batch and in_backward >= (SHARES_IN_BACKWARD + 1) * each.share:
                return False
            return (
                MOST_SHARES * padded * each.share <= each.slack(wholes=0)
                and MOST_SHARES * each.rounding(each.share) <= each.share * 3 / 4
            )

        return sizes(_narrowest(127, fits))

    @property
    def unit(self) -> int:
        return 4 * self.width * (self.width + 1)

    @property
    def share(self) -> float:
        return self.unit / self.ranks

    @property
    def activation(self) -> int:
        return 4 * self.width * self.rows

    def slack(self, wholes: float) -> float:
        return min(LAYER_SLACK * self.unit, math.inf if wholes else self.share / 8)

    def rounding(self, copy: float, depths: tuple[int, int] = DEPTHS) -> float:
        """What the allocator may add, for each layer, to one copy of `copy` bytes a layer: in a
        tensor for each parameter, or in one for the whole model."""
        few, many = depths
        padded = copy * (1 + padding(self.width, self.ranks))
        added = self.granularity.most_added
        return max(2 * added(padded), added(many * padded) / (many - few))

    def layer(
        self,
        shares: float,
        wholes: float = 0,
        saved: int = 0,
        itemsize: int = 4,
        depths: tuple[int, int] = DEPTHS,
    ) -> float:
        """What one more layer may add, if it keeps `saved` activations. Elements have at least
        `itemsize` bytes, so that a share may stand for several tensors."""
        activation = self.activation * itemsize / 4
        return (
            shares * self.share
            + wholes * self.unit
            + self.slack(wholes)
            + saved * (activation + self.granularity.most_added(activation))
            + math.ceil(shares * 4 / itemsize) * self.rounding(self.share, depths)
            + math.ceil(wholes) * self.rounding(self.unit, depths)
        )

    def spare(self, working: bool) -> float:
        """What a model may hold whatever its depth."""
        if not working:
            return RESTING * self.unit
        return WORKING * self.unit + 2 * SAVED * self.activation
