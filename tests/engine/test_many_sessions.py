"""Up to 64 sessions run together, and fewer hold no memory for the rest."""

import pytest

from mag.engine import SamplingOptions
from mag.errors import MagError
from mag.kernels.ir.graph import Shape
from tests.support.engines import (
    Reply,
    ask,
    assert_pages_add_up,
    assert_same_logits,
    inside,
    loaded_of,
    request,
    runner_of,
    send_together,
    settle,
    words,
)
from tests.support.logits import TORCH_DEVICES

PROMPTS = [words(5 + i, seed=i) for i in range(64)]


def penalised(seed):
    return SamplingOptions(
        temperature=0, seed=seed, presence_penalty=1.5, logit_bias={40 + seed: 2}
    )


def batch_sizes(engine):
    """A set that fills with the sessions of each step from now on."""
    executor, sizes = loaded_of(engine).executor, set()
    run = executor.run
    executor.run = lambda rows, shape: (
        sizes.add(sum(bool(r.tokens) for r in rows)),
        run(rows, shape),
    )
    return sizes


@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_a_reply_among_64_is_the_one_it_would_be_alone(serve, family, device):
    engine = serve(family, device, sessions=64, draft="off")
    requests = [
        request(engine, prompt, 12, penalised(i), logprobs=5, reuse_prefix=False)
        for i, prompt in enumerate(PROMPTS)
    ]
    alone = {i: Reply() for i in (0, 15, 16, 40, 63)}
    for i, reply in alone.items():
        engine.submit(requests[i], reply)
        reply.wait()
    sizes, crowd = batch_sizes(engine), [Reply() for _ in requests]
    engine.submit_together(list(zip(requests, crowd, strict=True)))
    assert {reply.finished.reason for reply in crowd} == {"length"} and max(sizes) == 64
    for i, reply in alone.items():
        assert_same_logits(crowd[i], reply)
    settle(engine)
    assert_pages_add_up(engine)


@pytest.mark.parametrize("device", TORCH_DEVICES)  # slabs hold every slot's row of penalties
def test_sixteen_sessions_hold_no_memory_for_more(serve, device):
    engine = serve("llama", device, sessions=64, draft="off")
    for reply in send_together(engine, PROMPTS[:16], 4):
        reply.wait()
    executor = loaded_of(engine).executor
    assert runner_of(engine).slots.count == 16 and not executor.built(Shape(64, 1))
    rows = executor.tables._pools[0]
    assert rows.backed_bytes == rows.bytes_for(16, first=True)


def test_without_the_larger_and_the_mixed_steps_the_others_wait_their_turn(serve, caplog):
    engine = serve("llama", "cpu", sessions=64, draft="off")
    ask(engine, words(3))

    def fail(shape, draft=None):
        raise MagError("it does not compile")

    inside(engine, lambda: setattr(loaded_of(engine).executor, "compile", fail))
    sizes = batch_sizes(engine)
    replies = send_together(engine, PROMPTS[:20], 40)
    assert {reply.finished.reason for reply in replies} == {"length"} and max(sizes) <= 16
    assert "at most 16 sessions run together: it does not compile" in caplog.text
    assert "no mixed steps of" in caplog.text


def test_requests_that_wait_for_memory_add_no_slots(cramped):
    engine = cramped("llama", 3000, sessions=64)
    prompts = [words(1000, seed) for seed in range(20)]
    assert {reply.finished.reason for reply in send_together(engine, prompts, 2)} == {"length"}
    assert runner_of(engine).slots.count == 16
