"""The solver, on machines that are only described."""

import pytest

from mag.formats import open_checkpoint
from mag.kernels.planning import placement
from mag.kernels.planning.layer_cost import LayerCost, cut
from mag.kernels.planning.placement import Place, solve
from mag.models import trace
from tests.support.models import tiny_model

GB = 1e9
REST = LayerCost(dense=1.08 * GB, dense_read=0.54 * GB, launches=3)
MOE = [LayerCost(39e6, 490e6, 1.6e6, 224, 42e6, 15e6, 75e6, 50e6, 9)] * 40  # 22 GB in all
DENSE = [LayerCost(260e6, 0, 2.4e6, 224, 262e6, 0, 760e6, 0, 7)] * 64  # 18 GB


def card(room, number=0, bandwidth=900e9, link=25e9, **options):
    return placement.gpu(f"cuda:{number}", room * GB, bandwidth, link, **options)


def host(room=60, bandwidth=60e9, threads=8):
    return placement.cpu(room * GB, bandwidth, 3e9, threads)


def counts(layout):
    return [sum(place.device == n for place in layout.places) for n in range(len(layout.devices))]


def test_what_fits_on_the_first_card_stays_there():
    assert solve(REST, MOE, [card(30), card(30, 1, 2000e9)], host(), 16384).whole


@pytest.mark.parametrize("layers", [MOE, DENSE])
def test_two_16_gb_cards_share_the_layers_and_the_room_for_context(layers):
    layout = solve(REST, layers, [card(15), card(15, 1)], host(), 16384)
    assert layout.resident and abs(layout.spare[0] - layout.spare[1]) < 1.2 * GB
    assert len(layout.lines()) == 2 and layout.lines()[1].endswith(f"-{len(layers)} on cuda:1")


def test_unequal_cards_get_unequal_parts():
    layout = solve(REST, MOE, [card(21), card(7, 1, 400e9)], host(), 16384)
    assert layout.resident and counts(layout) == [30, 10, 0]


def test_a_small_card_streams_experts_from_ram():
    layout = solve(REST, MOE, [card(7)], host(), 16384)
    assert set(layout.places) == {Place(0, 0, offloaded=True)}
    assert layout.caches[0] == pytest.approx(0.2, abs=0.02)
    assert layout.lines() == ["layers 1-40 on cuda:0, experts from RAM"]


def test_behind_a_slow_link_the_cpu_runs_the_experts_that_do_not_fit():
    layout = solve(REST, MOE, [card(7, link=3e9)], host(threads=32, bandwidth=200e9), 16384)
    assert layout.lines() == ["layers 1-8 on cuda:0", "layers 9-40 on cuda:0, experts on cpu"]


def test_without_enough_ram_experts_come_from_disk():
    layout = solve(REST, MOE, [card(7)], host(8), 16384)
    assert layout.lines()[-1] == "layers 9-40 on cuda:0, experts from disk on cpu"
    assert layout.decode_seconds > solve(REST, MOE, [card(7)], host(), 16384).decode_seconds


def test_a_second_card_takes_whole_layers_off_the_stream():
    alone, both = (solve(REST, MOE, cards, host(), 16384) for cards in ([card(7)], [card(7)] * 2))
    assert both.places[0].offloaded and both.places[-1] == Place(1, 1)
    assert both.decode_seconds < 0.8 * alone.decode_seconds


def test_a_dense_model_overflows_to_the_cpu():
    layout = solve(REST, DENSE, [card(11)], host(), 16384)
    assert counts(layout) == [36, 28] and min(layout.spare) >= 0


def test_unified_memory_counts_once():
    assert solve(REST, DENSE, [card(12, unified=True)], host(12), 16384) is None
    layout = solve(REST, MOE, [card(12, unified=True)], host(12), 16384)
    assert set(layout.places) == {Place(0, 1, offloaded=True)}
    assert layout.caches[1] * 40 * 490e6 < 9 * GB


@pytest.mark.parametrize(("room", "line"), [(30, ""), (8, ", experts from disk")])
def test_a_cpu_alone(room, line):
    assert solve(REST, MOE, [], host(room), 16384).lines() == [f"layers 1-40 on cpu{line}"]


def test_what_fits_nowhere_has_no_layout():
    assert solve(REST, DENSE, [card(4)], host(4), 16384) is None
    assert solve(REST, MOE, [], host(2), 16384) is None
    assert solve(REST, MOE, [], host(4), 10**6) is None


def test_devices_that_are_asked_for_get_a_part():
    cards = [card(70), card(70, 1)]
    assert counts(solve(REST, DENSE, cards, host(), 16384, all_gpus=True)) == [32, 32, 0]
    assert counts(solve(REST, DENSE, cards[:1], host(), 16384, with_cpu=True)) == [63, 1]


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4"])
def test_the_pieces_of_a_graph_hold_each_op_once(tmp_path, family):
    graph = trace(open_checkpoint(tiny_model(tmp_path, family))).graph
    rest, layers = cut(graph)
    assert sorted(map(id, sum(layers, rest))) == sorted(map(id, graph.ops))
    for ops, stream in zip(layers, graph.landmarks.streams[1:], strict=True):
        assert stream in ops[-1].outputs
    pieces = [LayerCost.of(ops, "k8v4") for ops in (rest, *layers)]
    total = sum(weight.nbytes for weight in graph.weights)
    assert sum(p.dense + p.experts for p in pieces) == pytest.approx(total, rel=0.01)
