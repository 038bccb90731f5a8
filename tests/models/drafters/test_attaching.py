"""What a drafter adds to its target's graph, and which files are refused."""

import json
import math
from collections import Counter

import gguf
import numpy as np
import pytest

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.planning.cost import step_cost
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.models import drafters, trace
from tests.support.convert import write_gguf
from tests.support.drafters import (
    PAIRS,
    block_config,
    block_gguf,
    block_shapes,
    mtp,
    random_weights,
    write_drafter,
)
from tests.support.full_size import SOURCES, full_size_config
from tests.support.models import tiny_model
from tests.support.shapes import hf_shapes
from tests.support.triton import CARDS, Interpreted


def attached(target, drafter, quantize="none"):
    graph = trace(open_checkpoint(target, quantize)).graph
    checkpoint = open_checkpoint(drafter, quantize)
    kind = drafters.kind_of(checkpoint) or "mtp"
    return drafters.attach(drafters.TargetModel("the target", graph), kind, checkpoint)


def dflash_file(folder, changes=(), kind="dflash", **config):
    config = block_config(kind, **config)
    settings, tensors = block_gguf(config, random_weights(block_shapes(config)))
    return write_drafter(folder / "drafter.gguf", "dflash", settings | dict(changes), tensors)


def sparse_folder(folder, config, shapes):
    """It has the real header, and takes no room."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return folder


@pytest.mark.parametrize("name", PAIRS)
def test_every_step_lowers_for_triton(pairs, name):
    graph = attached(*pairs(name).hf, "q8")
    backend = Interpreted(CARDS["sm_90"])
    executor = Executor(backend, graph, stand_ins(graph), kv="k8v4", context=4096, slots=2)
    steps = [(shape, None) for shape in (Shape(1, 128), executor.shapes.verifying(2, 4))]
    for shape, draft in [*steps, *((executor.shapes.drafting(2, d), d) for d in graph.drafts)]:
        executor.build(shape, draft)
        assert executor.built(shape, draft)


@pytest.mark.parametrize("source", SOURCES)
def test_a_full_size_dflash_adds_little_to_its_targets_steps(tmp_path, source):
    target, drafter = (full_size_config(f"Qwen3.6-35B-A3B{end}", source) for end in ("", "-DFlash"))
    target = sparse_folder(tmp_path / "target", target, hf_shapes(target | target["text_config"]))
    drafter = sparse_folder(tmp_path / "drafter", drafter, block_shapes(drafter))
    alone, graph = trace(open_checkpoint(target)).graph, attached(target, drafter, "q8")
    for folder in (target, drafter):
        (folder / "model.safetensors").unlink()
    (draft,) = graph.drafts
    assert draft.length == 15 and set(draft.tokens[1:]) == {248077}
    layers = Counter(
        (op.kv_cache.window, op.sight) for op in draft.ops if type(op) is ops.Attention
    )
    assert layers == {(4096, "own"): 5, (0, "step"): 1}
    for shape in (Shape(1, 1), Shape(1, 4096)):
        before, after = (step_cost(each, shape, 0, "k8v4") for each in (alone, graph))
        assert after.bytes < 1.03 * before.bytes and after.flops < 1.03 * before.flops
    taps = [op.parts[0].x for op in graph.ops if isinstance(op, ops.Concat)]
    assert [graph.landmarks.streams.index(x) for x in taps] == [2, 7, 12, 17, 23, 28, 33, 38]


def test_all_passes_share_their_weights_and_the_targets_head(pairs):
    target = pairs("mtp-qwen35moe").gguf[0]
    names = Counter(weight.name for weight in attached(target, target).weights)
    assert {name for name, count in names.items() if count > 1} == {
        *("blk.1.attn_q.weight", "blk.2.attn_q.weight"),  # its queries, and its gates
        "rope frequencies",
    }


def test_the_upkeep_of_an_mtp_head_runs_no_attention_and_no_experts(pairs):
    target = pairs("mtp-qwen35moe").gguf[0]
    added = attached(target, target).ops[len(trace(open_checkpoint(target)).graph.ops) :]
    gemms = [op.gemms[0].weight.name for op in added if isinstance(op, ops.Linear)]
    assert [name.split(".")[2] for name in gemms] == ["nextn", "nextn", "attn_k", "attn_v"]
    assert not any(isinstance(op, ops.Attention | ops.Experts) for op in added)


def guessed_logits(graph):
    session, draft = ReferenceSession(), graph.drafts[-1]
    session.forward(graph, list(b"Some text"))
    values = session.step(draft.ops, {}, [65, *draft.tokens[1:]], verify=True)
    return values[next(op for op in reversed(draft.ops) if isinstance(op, ops.Argmax)).logits]


def test_a_matrix_whose_blocks_span_the_taps_is_multiplied_whole(pairs, tmp_path):

    config = block_config("dflash", taps=(0, 1, 2, 3))
    settings, tensors = block_gguf(config, random_weights(block_shapes(config)))
    blocks = np.random.default_rng(0).integers(0, 256, (64, 210), np.uint8)
    blocks[:, 208:] = np.array([1e-4], np.float16).view(np.uint8)
    floats = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q6_K)
    logits = []
    for kind, fc in (("Q6_K", blocks), ("F32", floats)):
        path = tmp_path / f"{kind}.gguf"
        write_drafter(path, "dflash", settings, tensors | {"fc.weight": fc}, {"fc.weight": kind})
        logits.append(guessed_logits(attached(pairs("dflash-yarn").gguf[0], path)))
    assert logits[0].allclose(logits[1], atol=1e-3)


def test_an_mtp_head_may_come_in_a_file_of_its_own(tmp_path):
    def write_apart(metadata, tensors):
        kept = ((n, w, "F32") for n, w in tensors.items() if not n.startswith(("blk.0", "blk.1")))
        write_gguf(tmp_path / "mtp-tiny.gguf", metadata, kept)

    whole, apart = mtp(tmp_path, "qwen35", write_apart).gguf[0], tmp_path / "mtp-tiny.gguf"
    assert [drafters.kind_of(open_checkpoint(path)) for path in (whole, apart)] == [None, "mtp"]
    assert guessed_logits(attached(whole, apart)).equal(guessed_logits(attached(whole, whole)))
    with pytest.raises(MagError, match="made for a model with 2 layers, not 4"):
        attached(tiny_model(tmp_path, "nemotron_h"), apart)


@pytest.mark.parametrize(
    ("stated", "sights"),
    [(True, ["own", "own"]), (False, ["step", "step"]), ([False, True], ["step", "own"])],
)
def test_a_file_may_say_which_layers_are_causal(pairs, tmp_path, stated, sights):
    graph = attached(pairs("dflash").gguf[0], dflash_file(tmp_path, {"attention.causal": stated}))
    assert [op.sight for op in graph.drafts[0].ops if isinstance(op, ops.Attention)] == sights


def test_dspark_may_leave_the_anchors_row_out(pairs, tmp_path):
    drafter = dflash_file(tmp_path, {"sample_from_anchor": False}, "dspark")
    (draft,) = attached(pairs("dspark").gguf[0], drafter).drafts
    assert (len(draft.tokens), draft.first_row, draft.length) == (9, 1, 8)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"embedding_length": 128}, "cannot draft for the target: .* a width of 128, not 64"),
        ({"tokenizer.ggml.tokens": ["a"]}, "cannot draft for the target: .* vocabulary of 1, not"),
        ({"target_layers": [1, 3]}, "cannot draft for the target: .* 3 layers, not 2"),
        ({"target_layers": [2, 1]}, "must be rising numbers"),
        ({"tokenizer.ggml.mask_token_id": 999}, "mask token 999"),
        ({"attention.value_scale": 0.5}, "value_scale to 0.5, which is not supported"),
        ({"block_count": 1}, "holds tensor 'blk.1.attn_k.weight'"),
    ],
)
def test_a_dflash_that_does_not_fit_is_refused(pairs, tmp_path, changes, problem):
    with pytest.raises(MagError, match=f"drafter.gguf .*{problem}"):
        attached(pairs("dflash").gguf[0], dflash_file(tmp_path, changes))


def test_an_assistant_needs_its_targets_keys(pairs):
    with pytest.raises(MagError, match="made for a model with 1 KV heads of 32 in its sliding"):
        attached(pairs("dflash").gguf[0], pairs("assistant").gguf[1])


@pytest.mark.parametrize("name", ["assistant", "dflash", "dflash2", "dspark"])
def test_a_drafter_is_no_model(pairs, name):
    for _, drafter in (pairs(name).hf, pairs(name).gguf):
        with pytest.raises(MagError, match=rf"is a drafter \({name}\) .* give this to --draft"):
            trace(open_checkpoint(drafter))
