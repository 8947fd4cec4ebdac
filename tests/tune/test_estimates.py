"""The cost model beside recorded engines: it must know where the time goes, not only the sum."""

import pytest

from quantkit.platforms.cost import H100
from tests.tune import recorded
from tests.tune.plans import BATCH, LABELS, plan, total


@pytest.mark.parametrize("label", LABELS)
def test_an_engine_takes_what_is_expected(label):
    assert total(H100, plan(label)) == pytest.approx(recorded.engine(label)[0], rel=0.1)


@pytest.mark.parametrize("label", LABELS)
def test_layers_and_the_kernels_between_them_each_take_their_share(label):
    timed = recorded.timed_kernels(label)
    for is_layer in (True, False):
        part = [(x, ms) for x, ms in timed if bool(x.macs) == is_layer]
        expected = sum(H100.ms(x, BATCH) for x, _ in part)
        assert expected == pytest.approx(sum(ms for _, ms in part), rel=0.25)


@pytest.mark.parametrize("label", LABELS)
def test_only_what_tensorrt_copies_is_expected_to_be_copied(label):
    """A Split is no kernel, and a residual Add writes straight into the Concat after it."""
    copied = [x.name for x in plan(label).kernels if x.kind == "copy"]
    assert copied == ["left", "right", "enlarged"]
    assert sum(x.name.endswith(" copy") for x in recorded.engine(label)[1]) == len(copied)
