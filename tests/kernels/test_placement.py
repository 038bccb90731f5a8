"""The solver, on machines that are only described."""

from dataclasses import replace

import pytest

from mag.formats import open_checkpoint
from mag.kernels.ir.graph import Shape
from mag.kernels.planning.cost import ModelCost, Place, step_cost
from mag.kernels.planning.device import CONSTANTS, DeviceProfile
from mag.kernels.planning.fusion import fuse, without_last
from mag.kernels.planning.layer_cost import LayerCost, cut
from mag.kernels.planning.placement import solve
from mag.models import trace
from tests.support.models import tiny_model

GB = 1e9


def model(count, *sizes, heavy, light):
    layer = LayerCost(*sizes, heavy, light, attended=((0, 224, 4096),))
    return ModelCost(LayerCost(1.08 * GB, dense_read=0.54 * GB, heavy_ops=3), (layer,) * count)


MOE = model(40, 39e6, 490e6, 1.6e6, 224 * 64, 42e6, 15e6, 75e6, 50e6, heavy=7, light=4)  # 22 GB
DENSE = model(64, 260e6, 0, 2.4e6, 224 * 64, 262e6, 0, 760e6, 0, heavy=6, light=2)  # 18 GB


def card(room, number=0, bandwidth=900e9, link=25e9, unified=False):
    memory, name = room * GB + CONSTANTS["gpu"].workspace_bytes, f"cuda:{number}"
    return DeviceProfile("gpu", "", memory, bandwidth, "measured", name, link, unified, opened=True)


def host(room=60, bandwidth=60e9, threads=8):
    return DeviceProfile("cpu", "", room * GB, bandwidth, "measured", "cpu", 3e9, threads=threads)


def counts(layout):
    return [sum(place.device == n for place in layout.places) for n in range(len(layout.devices))]


def test_what_fits_on_the_first_card_stays_there():
    assert solve(MOE, [card(30), card(30, 1, 2000e9)], host(), 16384).whole


@pytest.mark.parametrize("cost", [MOE, DENSE])
def test_two_16_gb_cards_share_the_layers_and_the_room_for_context(cost):
    layout = solve(cost, [card(15), card(15, 1)], host(), 16384)
    assert layout.resident and abs(layout.spare[0] - layout.spare[1]) < 1.2 * GB
    assert len(layout.lines()) == 2 and layout.lines()[1].endswith(f"-{len(cost.layers)} on cuda:1")


def test_cards_share_a_model_though_it_may_have_no_ram():
    nothing = replace(host(), memory_bytes=0)
    assert solve(replace(MOE, vocabulary=1000), [card(15), card(15, 1)], nothing, 16384).resident


def test_unequal_cards_get_unequal_parts():
    layout = solve(MOE, [card(21), card(7, 1, 400e9)], host(), 16384)
    assert layout.resident and counts(layout) == [30, 10, 0]


def test_a_small_card_streams_experts_from_ram():
    layout = solve(MOE, [card(7)], host(), 16384)
    assert set(layout.places) == {Place(0, 0, offloaded=True)}
    assert layout.caches[0] == pytest.approx(0.2, abs=0.02)
    assert layout.lines() == ["layers 1-40 on cuda:0, experts from RAM"]


def test_layers_without_experts_do_not_break_a_line():
    mixed = replace(MOE, layers=(MOE.layers[0]._replace(experts=0), MOE.layers[0]) * 20)
    layout = solve(mixed, [card(7)], host(), 16384)
    assert layout.lines() == ["layers 1-40 on cuda:0, experts from RAM"]


def test_behind_a_slow_link_the_cpu_runs_the_experts_that_do_not_fit():
    layout = solve(MOE, [card(7, link=3e9)], host(threads=32, bandwidth=200e9), 16384)
    assert layout.lines() == ["layers 1-8 on cuda:0", "layers 9-40 on cuda:0, experts on cpu"]


def test_the_cpu_adds_to_the_link_what_its_threads_and_the_ram_allow():
    gpu = card(7, link=25e9)
    assert gpu.assisted_by(host(bandwidth=200e9, threads=4)).assist == 16e9
    assert gpu.assisted_by(host(bandwidth=60e9, threads=16)).assist == 20e9
    assert gpu.assisted_by(host(bandwidth=30e9)).assist == 0
    alone = solve(MOE, [gpu], host(), 16384)
    shared = alone.sped_up(2)
    misses = 40 * 15e6 * (1 - alone.caches[0]) / 25e9
    assert alone.decode_seconds - shared.decode_seconds == pytest.approx(misses / 2 - 40 * 21e-6)
    assert (shared.prefill_seconds, shared.spare) == (alone.prefill_seconds, alone.spare)
    assert shared.sped_up(0) == alone


def test_without_enough_ram_experts_come_from_disk():
    layout = solve(MOE, [card(7)], host(8), 16384)
    assert layout.lines()[-1] == "layers 9-40 on cuda:0, experts from disk on cpu"
    assert layout.decode_seconds > solve(MOE, [card(7)], host(), 16384).decode_seconds


def test_a_second_card_takes_whole_layers_off_the_stream():
    alone, both = (solve(MOE, cards, host(), 16384) for cards in ([card(7)], [card(7)] * 2))
    assert both.places[0].offloaded and both.places[-1] == Place(1, 1)
    assert both.decode_seconds < 0.8 * alone.decode_seconds


def test_a_dense_model_overflows_to_the_cpu():
    layout = solve(DENSE, [card(11)], host(), 16384)
    assert counts(layout) == [36, 28] and min(layout.spare) >= 0


def test_unified_memory_counts_once():
    assert solve(DENSE, [card(12, unified=True)], host(12), 16384) is None
    layout = solve(MOE, [card(12, unified=True)], host(12), 16384)
    assert set(layout.places) == {Place(0, 1, offloaded=True)}
    assert layout.caches[1] * 40 * 490e6 < 9 * GB


@pytest.mark.parametrize(("room", "line"), [(30, ""), (8, ", experts from disk")])
def test_a_cpu_alone(room, line):
    assert solve(MOE, [], host(room), 16384).lines() == [f"layers 1-40 on cpu{line}"]


def test_what_fits_nowhere_has_no_layout():
    assert solve(DENSE, [card(4)], host(4), 16384) is None
    assert solve(MOE, [], host(2), 16384) is None
    assert solve(MOE, [], host(4), 10**6) is None


def test_devices_that_are_asked_for_get_a_part():
    cards = [card(70), card(70, 1)]
    assert counts(solve(DENSE, cards, host(), 16384, all_gpus=True)) == [32, 32, 0]
    assert counts(solve(DENSE, cards[:1], host(), 16384, with_cpu=True)) == [63, 1]


@pytest.mark.parametrize(
    "family", ["llama", "qwen35moe", "gemma4", "nemotron_h_moe", "qwen4exp", "glm4moelite"]
)
def test_the_layers_costs_add_up_to_the_step_that_is_run(tmp_path, family):
    graph = trace(open_checkpoint(tiny_model(tmp_path, family))).graph
    total, run = ModelCost.of(graph, "k8v4", 2).total, without_last(fuse(graph))
    assert total.heavy_ops + total.light_ops == len(run.ops)
    moved = total.dense_read + total.experts_read + total.attention(1000).bytes
    assert moved == pytest.approx(step_cost(run, Shape(2, 1), 1000, "k8v4").bytes)


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4"])
def test_the_layers_of_a_graph_hold_each_op_once(tmp_path, family):
    graph = trace(open_checkpoint(tiny_model(tmp_path, family))).graph
    rest, layers = cut(graph)
    assert sorted(map(id, sum(layers, rest))) == sorted(map(id, graph.ops))
    for ops, stream in zip(layers, graph.landmarks.streams[1:], strict=True):
        assert stream in ops[-1].outputs
    total = sum(weight.nbytes for weight in graph.weights)
    assert ModelCost.of(graph, "k8v4").weight_bytes == pytest.approx(total, rel=0.01)
