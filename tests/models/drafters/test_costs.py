"""What a learned drafter adds to its target's cost."""

import pytest

from mag.formats import open_checkpoint
from mag.kernels.planning.cost import ModelCost
from mag.models import trace
from tests.models.drafters.test_attaching import attached
from tests.support.drafters import PAIRS


@pytest.mark.parametrize("name", PAIRS)
def test_a_drafters_weights_count(pairs, name):
    target, drafter = pairs(name).hf
    graphs = trace(open_checkpoint(target, "none")).graph, attached(target, drafter)
    plain, drafting = (ModelCost.of(graph, "k8v4") for graph in graphs)
    assert len(drafting.layers) == len(plain.layers)
    added = graphs[1].weight_bytes - graphs[0].weight_bytes
    assert drafting.weight_bytes - plain.weight_bytes == pytest.approx(added, rel=0.01)
