"""At every world size the bounds admit each legal layout, and no extra copy. No process runs."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_conformance.harness import Granularity
from fsdp_conformance.harness.devices.base import CUDA_GRANULARITY
from fsdp_conformance.harness.plugin.options import MOST_RANKS
from fsdp_conformance.models.stack import SAVED
from fsdp_conformance.suites import _bounds
from fsdp_conformance.suites._bounds import DEPTHS, Sizes

pytestmark = pytest.mark.slow

MIB = 1 << 20
SIZES = range(2, 513)
FEW, MANY = DEPTHS


def up(value, multiple):
    return -(-value // multiple) * multiple


@st.composite
def layouts(draw):
    """A function from width, depth and ranks to the elements in each tensor of the fullest rank."""
    cut = draw(st.sampled_from(["rows", "parameters", "units", "model"]))
    alignment, flag = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(0, 1))

    def tensors(width, depth, ranks):
        weight, bias = width * width, width
        wholes = {
            "rows": [up(width, ranks) * width, bias] * depth,
            "parameters": [weight, bias] * depth,
            "units": [weight + bias] * depth,
            "model": [(weight + bias) * depth],
        }[cut]
        return [up(math.ceil(whole / ranks), alignment) + flag for whole in wholes]

    return tensors


def each_layout(test):
    quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
    return quick(given(layout=layouts())(test))


@pytest.fixture(scope="module")
def fitted():
    kinds = [(rounds, gathered) for rounds in (False, True) for gathered in (False, True)]
    return {
        (rounds, gathered): [
            Sizes.fit(
                ranks,
                CUDA_GRANULARITY if rounds else Granularity(),
                wide_batch=False,
                gathered=gathered,
            )
            for ranks in SIZES
        ]
        for rounds, gathered in kinds
    }


@pytest.fixture(scope="module")
def widths():
    return {n: (_bounds.width_to_divide(n), _bounds.width_to_send(n)) for n in SIZES}


@each_layout
def test_legal_shards_are_within_a_sixteenth_of_a_share(widths, layout):
    for ranks, (width, _) in widths.items():
        assert sum(layout(width, 9, ranks)) * ranks <= 17 / 16 * 9 * width * (width + 1), ranks


@each_layout
def test_two_legal_gathers_are_within_the_slack_on_the_wire(widths, layout):
    for ranks, (_, width) in widths.items():
        gathered = 2 * ranks * sum(layout(width, 5, ranks)) / (5 * width * (width + 1))
        assert 2 <= gathered <= 2.03, ranks


def held(sizes, layout, depth, shares, wholes, unlucky):
    """The bytes of so many copies. With bad luck, CUDA leaves 1 MiB on each large block."""
    pieces = [4 * each for each in layout(sizes.width, depth, sizes.ranks)]
    blocks = pieces * shares + [each * sizes.ranks for each in pieces] * wholes
    if sizes.granularity == Granularity():
        return sum(blocks)
    return sum(up(each, 512) + MIB * (unlucky and each > MIB) for each in blocks)


COPIES = [(1, 0), (2, 0), (3, 0), (4, 0), (1, 1), (2, 1)]


@pytest.mark.parametrize("rounds", [False, True], ids=["exact", "caching"])
@each_layout
def test_a_legal_layer_fits_its_bound(fitted, rounds, layout):
    for shares, wholes in COPIES:
        for sizes in fitted[rounds, bool(wholes)]:
            deep = held(sizes, layout, MANY, shares, wholes, unlucky=True)
            shallow = held(sizes, layout, FEW, shares, wholes, unlucky=False)
            bound = sizes.layer(shares, wholes)
            if sizes.unit <= MIB:
                assert (deep - shallow) / (MANY - FEW) <= bound, (sizes, shares, wholes)
            assert deep <= MANY * bound, (sizes, shares, wholes)


@pytest.mark.parametrize("rounds", [False, True], ids=["exact", "caching"])
def test_one_copy_more_never_fits(fitted, rounds):
    for sizes in fitted[rounds, False]:
        for shares in range(5):
            assert sizes.layer(shares) < (shares + 1) * sizes.share, sizes
    for sizes in fitted[rounds, True]:
        for wholes in (1, 2, 3):
            assert sizes.layer(0, wholes) < (wholes + 1) * sizes.unit, sizes


@pytest.mark.parametrize("rounds", [False, True], ids=["exact", "caching"])
def test_one_copy_more_never_fits_where_backward_has_freed_the_activations(fitted, rounds):
    for sizes in fitted[rounds, False]:
        for shares in range(3):
            assert sizes.layer(shares, saved=SAVED) < (shares + 1) * sizes.share, sizes


def test_units_in_flight_are_never_large_blocks(fitted):
    """Whether a large block is split depends on what is cached, which would blur the peaks."""
    for sizes in (each for kind in fitted.values() for each in kind[: MOST_RANKS - 1]):
        assert sizes.unit * (1 + _bounds.padding(sizes.width, sizes.ranks)) <= MIB, sizes


def test_small_worlds_keep_the_sizes_that_deviation_files_quote(fitted):
    assert [sizes.unit for sizes in fitted[False, False][:3]] == [65024] * 3
    assert [_bounds.width_to_divide(ranks) for ranks in (2, 3, 4)] == [95] * 3
