import pytest

from mag.cluster.layout import BoxResources, ReplicaLayout, lay_out
from mag.errors import MagError

MIXED = [BoxResources(cpus=16, gpus=2), BoxResources(cpus=8, gpus=1), BoxResources(cpus=0, gpus=0)]


@pytest.mark.parametrize(
    ("nodes", "replicas", "device", "layout"),
    [
        (MIXED, None, "auto", ReplicaLayout(3, cpus=0, gpus=1)),
        (MIXED, 2, "auto", ReplicaLayout(2, cpus=0, gpus=1)),
        (MIXED, None, "cpu", ReplicaLayout(2, cpus=8, gpus=0)),
        (MIXED, 4, "cpu", ReplicaLayout(4, cpus=5, gpus=0)),
        ([BoxResources(2, 0)], 2, "auto", ReplicaLayout(2, cpus=1, gpus=0)),
        ([BoxResources(12, 0)], None, "auto", ReplicaLayout(1, cpus=12, gpus=0)),
    ],
)
def test_each_replica_gets_a_gpu_or_an_equal_share_of_cpus(nodes, replicas, device, layout):
    assert lay_out(nodes, replicas, device) == layout


@pytest.mark.parametrize(
    ("nodes", "replicas", "words"),
    [(MIXED, 4, "a GPU, and the cluster has 3, not 4"), ([BoxResources(0, 0)], None, "a CPU")],
)
def test_replicas_that_could_never_start_are_refused(nodes, replicas, words):
    with pytest.raises(MagError, match=words):
        lay_out(nodes, replicas, "auto")
