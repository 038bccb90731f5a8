"""Images in the engine: the prefix cache, the encoder's turns and its memory."""

import functools
import time

import pytest

from mag.chat import ChatFormat
from mag.engine import Engine, EngineOptions
from mag.engine.commands import Limit, Release
from mag.engine.execution import vision
from mag.engine.execution.runner import ModelRunner
from mag.errors import OutOfMemoryError
from mag.library import LocalModel
from mag.library.local import at_path
from mag.models.vision import find_encoder
from mag.server.api.chat_completions import ChatCompletions
from tests.support.engines import (
    ask,
    assert_pages_add_up,
    assert_same_logits,
    inside,
    runner_of,
    send,
    settle,
    until,
    words,
)
from tests.support.vision import encoded, picture, tiny_vision_model, user

CAT, DOG = picture(seed=1), picture(seed=2)
NAMES = ["smolvlm", "qwen35", "gemma4moe"]  # attention alone, M-RoPE with state, and whole images


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def start(files, store_folder, request):
    def start(name, device="cpu", **options):
        usual = {"tune": False, "activations": "f16", "kv": "f16", "draft": "off", "sessions": 4}
        engine = Engine(EngineOptions(device, store=store_folder, **usual | options))
        engine.add_model(at_path(files(name)[1]))
        engine.start()
        request.addfinalizer(engine.stop)
        return engine

    return start


def prompt_of(engine, *messages):
    model = engine.model()
    chat = ChatFormat(model.tokenizer, lambda: find_encoder(model.checkpoint, model.graph))
    return chat.prompt(ChatCompletions({"messages": list(messages)}).ask.source)


def show(engine, *messages, max_tokens=8, **fields):
    prompt = prompt_of(engine, *messages)
    own = {"images": prompt.images, "resume_points": prompt.resume_points, "logprobs": 5}
    return send(engine, prompt.tokens, max_tokens, **own | fields)


def encoded_so_far(engine):
    return runner_of(engine).vision.encoded


@pytest.mark.parametrize("name", NAMES)
def test_an_image_that_is_sent_again_is_neither_encoded_nor_read_again(start, name):
    engine = start(name)
    show(engine, user(CAT, "What is it?")).wait()
    inside(engine, runner_of(engine).vision.unload)
    as_bitmap = f"data:image/bmp;base64,{encoded(CAT, 'BMP')}"
    again = user("", "Which colour?")
    again["content"][0] = {"type": "image_url", "image_url": {"url": as_bitmap}}
    warm = show(engine, again)
    assert warm.cached >= prompt_of(engine, again).images.images[0].end
    assert encoded_so_far(engine) == 1
    assert_same_logits(warm, show(engine, again, reuse_prefix=False).wait())
    assert_pages_add_up(engine)


@pytest.mark.parametrize("name", NAMES)
def test_images_that_differ_in_one_pixel_share_no_hit(start, name):
    engine, other = start(name), CAT.copy()
    other.putpixel((119, 71), (1, 2, 3))
    first, second = inside(engine, lambda: [show(engine, user("Look: ", p)) for p in (CAT, other)])
    third = show(engine, user("Look: ", DOG)).wait()
    begins = prompt_of(engine, user("Look: ", CAT)).images.images[0].start
    assert max(first.cached, second.cached, third.cached) < begins
    assert encoded_so_far(engine) == 3
    assert third.sampled[0].alternatives != first.sampled[0].alternatives


def test_an_image_comes_back_from_disk_only_under_the_same_encoder(start, files):
    def cached_after_a_restart():
        engine = start("qwen35")
        cached = show(engine, user(*[CAT, DOG] * 3, "Hm?")).cached
        engine.stop()
        return cached

    assert cached_after_a_restart() == 0
    assert cached_after_a_restart() > 400
    files("qwen35")[1].with_name("mmproj-F32.gguf").touch()
    assert cached_after_a_restart() < 10


@pytest.mark.parametrize("name", NAMES)
def test_a_sequence_that_is_preempted_anywhere_goes_on_as_before(start, name, monkeypatch):
    engine, message = start(name), user(picture((200, 160)), "and", DOG, "?")
    cold = show(engine, message, reuse_prefix=False).wait()
    step, places = ModelRunner.step, []

    def preempting(runner):
        busy = step(runner)
        for seq in runner.running:
            if seq.phase != "restoring" and seq.num_scheduled not in places:
                places.append(seq.num_scheduled)
                runner.suspend(seq)
        return busy

    monkeypatch.setattr(ModelRunner, "step", preempting)
    assert_same_logits(show(engine, message).wait(), cold)
    assert len(places) > 8


@pytest.mark.parametrize("device", ["cpu", "mlx"])
def test_sessions_with_and_without_images_decode_together(start, device):
    if device == "mlx":
        pytest.importorskip("mlx.core")
    engine = start("qwen35", device)
    messages = [user(CAT, "?"), user("No image."), user(DOG, CAT, "!")]
    alone = [show(start("qwen35", disk=0), each).wait() for each in messages]
    together = inside(engine, lambda: [show(engine, each) for each in messages])
    for ours, theirs in zip(together, alone, strict=True):
        assert_same_logits(ours.wait(), theirs)


@pytest.mark.usefixtures("eager")
def test_drafts_are_verified_at_the_shifted_positions(start):
    plain = show(start("qwen35", disk=0), user(CAT, "?"), max_tokens=40).wait()
    engine = start("qwen35", draft="auto", disk=0)
    replies = [show(engine, user(CAT, "?"), max_tokens=40, logprobs=None).wait() for _ in "ab"]
    assert replies[0].tokens == replies[1].tokens == plain.tokens
    assert settle(engine).totals.accepted_tokens > 10


def test_a_session_decodes_on_while_an_image_is_encoded(start, monkeypatch):
    monkeypatch.setattr(vision, "SLICE_SECONDS", 0)
    engine, work, seen = start("smolvlm"), vision.VisionRunner.work, []
    talker = send(engine, words(8), 4000)

    def noting(runner, *arguments, **options):
        seen.append(len(talker.sampled))
        return work(runner, *arguments, **options)

    monkeypatch.setattr(vision.VisionRunner, "work", noting)
    until(lambda: talker.sampled)
    assert show(engine, user(CAT)).finished.reason == "length"
    talker.handle.cancel()
    assert len(set(seen)) > 20


def test_the_encoder_loads_at_the_first_image_and_gives_way_under_a_cap(start):
    engine = start("smolvlm", disk=0)
    ask(engine, words(8), reuse_prefix=False)
    before = settle(engine).memory
    assert runner_of(engine).vision.nbytes == 0
    show(engine, user(CAT), reuse_prefix=False).wait()
    weights = find_encoder(engine.model().checkpoint, engine.model().graph).tower.nbytes
    after = settle(engine).memory
    assert after.held - after.scratch - (before.held - before.scratch) >= weights > 0
    engine.command(Limit(memory=after.held - weights))
    until(lambda: runner_of(engine).vision.nbytes == 0)


def test_embeddings_that_outlast_their_encoder_can_still_be_evicted(start):
    engine = start("qwen35")
    show(engine, user(CAT)).wait()
    own = runner_of(engine).vision

    def unload_while_read():
        own._reading = set(own._embeddings)
        own.unload()

    inside(engine, unload_while_read)
    assert own.nbytes > 0
    engine.command(Release())
    until(lambda: own.nbytes == 0)


def test_an_encoder_waits_for_room_that_sessions_granules_take_up(start, monkeypatch):
    engine, held = start("qwen35", memory=256 << 20), []
    talker = send(engine, words(8), 300, reuse_prefix=False)
    until(lambda: talker.events)
    budget, advance = runner_of(engine)._budget, vision.VisionRunner._advance

    def what_seems_free(encoder, *_):
        return budget.unpinned() - encoder.tower.nbytes if runner_of(engine).running[1:] else 0

    def noted(*given):
        held.append(budget.held)
        advance(*given)

    monkeypatch.setattr(vision, "_working_bytes", what_seems_free)
    monkeypatch.setattr(vision.VisionRunner, "_advance", noted)
    assert show(engine, user(CAT)).finished.reason == "length" and len(talker.tokens) == 300
    assert max(held) <= 256 << 20


def test_an_encoder_that_cannot_fit_fails_its_request_alone(start, monkeypatch):
    engine = start("smolvlm", memory=256 << 20)
    monkeypatch.setattr(vision, "_working_bytes", lambda *_: 256 << 20)
    talker, looker = inside(engine, lambda: (send(engine, words(8), 30), show(engine, user(CAT))))
    assert isinstance(looker.finished.refusal, OutOfMemoryError)
    assert "the vision encoder needs 256" in looker.finished.error
    assert len(talker.tokens) == 30
    monkeypatch.undo()
    assert show(engine, user(CAT)).finished.reason == "length"


@pytest.mark.parametrize("rival", ["its own session", "an idle model", "a model that sees"])
def test_an_encoder_gets_the_memory_that_others_can_give_back(start, files, monkeypatch, rival):
    engine = start("qwen35", memory=256 << 20)
    other = engine.add_model(LocalModel("other", files("qwen35")[1]), default=False)
    engine.load()
    held = []  # by the sequence alone

    def all_the_rest(encoder, *_):
        held.append(held[0] if held else runner_of(engine)._budget.unused)
        return held[0] - encoder.tower.nbytes

    monkeypatch.setattr(vision, "_working_bytes", all_the_rest)
    wanted = show(engine, user(CAT), reuse_prefix=False).wait()
    inside(engine, runner_of(engine).vision.unload)
    if rival != "its own session":
        engine.load(other.id)
    asked = {"its own session": [None], "an idle model": [], "a model that sees": [other.id]}[rival]
    replies = inside(
        engine,
        lambda: [show(engine, user(CAT), model=m, reuse_prefix=False) for m in (None, *asked)],
    )
    for reply in replies:
        assert_same_logits(reply.wait(), wanted)


def test_a_request_that_is_cancelled_while_it_is_encoded_leaves_nothing_pinned(start, monkeypatch):
    engine, advance = start("smolvlm"), vision.VisionRunner._advance
    monkeypatch.setattr(vision.VisionRunner, "_advance", lambda *_: time.sleep(0.001))
    reply = show(engine, user(CAT))
    until(lambda: runner_of(engine) and runner_of(engine).vision.pinned_bytes)
    reply.handle.cancel()
    assert reply.finished.reason == "cancelled"
    until(lambda: runner_of(engine).vision.nbytes == 0)
    monkeypatch.setattr(vision.VisionRunner, "_advance", advance)
    assert show(engine, user(CAT)).finished.reason == "length"
