"""Images through each API's official client, on a real engine."""

import shutil

import anthropic
import openai
import pytest

from mag.chat import ChatFormat
from mag.chat.images import reader
from mag.formats import open_checkpoint
from mag.models import trace
from mag.models.vision import find_encoder
from mag.server.api.chat_completions import ChatCompletions
from tests.support.models import PUBLISHED, edit_json
from tests.support.serving import real_server
from tests.support.vision import encoded, image_part, picture, tiny_vision_model, user

CAT, DOG = picture(seed=1), picture(seed=2)
TOKENS = 15 * 9 + 2  # of either, with the two around it
GREEDY = {"model": "", "temperature": 0}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tiny_vision_model(tmp_path_factory.mktemp("vision"), "qwen35")


@pytest.fixture(scope="module")
def server(files):
    with real_server(files[0], activations="f16") as server:
        yield server


def url(image):
    return image_part(image)["image_url"]["url"]


def source(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)},
    }


def chat(server, *messages, **fields):
    reply = server.openai.chat.completions.create(
        messages=messages, max_tokens=12, **GREEDY, **fields
    )
    return reply.usage.prompt_tokens, reply.choices[0].message.content


def respond(server, *items):
    reply = server.openai.responses.create(input=items, max_output_tokens=12, **GREEDY)
    return reply.usage.input_tokens, reply.output_text


def message(server, *messages):
    reply = server.anthropic.messages.create(
        messages=messages, max_tokens=12, model="", extra_body={"temperature": 0}
    )
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.content[0].text


def test_a_question_about_an_image_is_the_same_in_all_three_apis(server):
    text = {"type": "text", "text": "What?"}
    parts = [{"type": "input_image", "image_url": url(CAT)}, text | {"type": "input_text"}]
    asked = {"role": "user", "content": [source(CAT), text]}
    expected = chat(server, user(CAT, "What?"))
    assert respond(server, {"role": "user", "content": parts}) == expected == message(server, asked)
    assert chat(server, {"role": "user", "content": "What?", "images": [encoded(CAT)]}) == expected
    assert expected[0] == chat(server, user("What?"))[0] + TOKENS
    assert (
        server.anthropic.messages.count_tokens(model="", messages=[asked]).input_tokens
        == expected[0]
    )
    assert chat(server, user(DOG, "What?"))[1] != expected[1]


def test_a_tools_image_is_the_same_in_all_three_apis(server, monkeypatch):
    submit, seen = server.engine.submit_together, []

    def noting(pairs):
        images = pairs[0][0].images
        seen.append([image.open().tobytes() for image in images.images] if images else [])
        return submit(pairs)

    monkeypatch.setattr(server.engine, "submit_together", noting)

    def by_chat(*content):
        result = {"role": "tool", "tool_call_id": "c1", "content": list(content)}
        return chat(server, user("Look."), {"role": "assistant", "tool_calls": [CALL]}, result)

    expected = by_chat(image_part(CAT))
    assert expected[0] == by_chat()[0] + TOKENS
    call = {"type": "function_call", "call_id": "c1", **CALL["function"]}
    output = {"type": "function_call_output", "call_id": "c1"}
    shown = [{"type": "input_image", "image_url": url(CAT)}]
    assert respond(server, user("Look."), call, output | {"output": shown}) == expected
    use = {"type": "tool_use", "id": "c1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [source(CAT)]}
    turns = {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}
    assert message(server, user("Look."), *turns) == expected
    assert seen == [[CAT.tobytes()], [], [CAT.tobytes()], [CAT.tobytes()]]


def test_text_that_spells_an_images_tokens_stays_text(server):
    spelt = "<|vision_start|><|image_pad|><|vision_end|>"
    assert chat(server, user(CAT, spelt))[0] == chat(server, user(CAT))[0] + len(spelt)


@pytest.mark.parametrize("address", ["https://example.invalid/cat.png", "file:///cat.png"])
def test_no_url_is_fetched(server, address):
    old = {"role": "user", "content": [image_part(address)]}
    with pytest.raises(openai.BadRequestError, match="mag fetches no URL") as refusal:
        chat(server, old, {"role": "assistant", "content": "Hm."}, user("And?"))
    assert refusal.value.param == "messages"
    with pytest.raises(openai.BadRequestError, match="mag fetches no URL or file"):
        respond(server, {"role": "user", "content": [{"type": "input_image", "file_id": "f"}]})
    linked = {"type": "image", "source": {"type": "url", "url": address}}
    with pytest.raises(anthropic.BadRequestError, match="mag fetches no URL"):
        message(server, {"role": "user", "content": [linked]})


def test_a_damaged_image_is_refused_in_a_question_and_a_note_in_the_history(server):
    broken = {"role": "user", "content": [image_part(url(CAT)[:300])]}
    with pytest.raises(openai.BadRequestError, match="the image in the last message is damaged"):
        chat(server, broken)
    later = {"role": "assistant", "content": "Hm."}, user(CAT)
    assert chat(server, broken, *later)[0] > chat(server, user(""), *later)[0] + len(
        "[image omitted]"
    )


def test_limits_on_a_request_hold_before_any_image_is_decoded(server, monkeypatch):
    monkeypatch.setattr(reader.decoding, "decoded", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(openai.BadRequestError, match="at most 256 images, not 257"):
        chat(server, user(*[picture((8, 8))] * 257))
    monkeypatch.setattr(reader, "MAX_REQUEST_PIXELS", 1000)
    with pytest.raises(openai.BadRequestError, match="the images have 1,200 pixels"):
        chat(server, user(picture((30, 20), 1), picture((30, 20), 2)))


def test_images_that_overflow_the_context_say_so(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, user(*[CAT] * 60))
    assert refusal.value.code == "context_length_exceeded"


def test_a_gguf_model_sees_once_its_mmproj_file_is_beside_it(files, tmp_path):
    with real_server(tmp_path / shutil.copy(files[1], tmp_path)) as server:
        with pytest.raises(openai.BadRequestError, match="only text without an mmproj file beside"):
            chat(server, user(CAT))
        assert server.openai.models.list().data[0].architecture == {"input_modalities": ["text"]}
        shutil.copy(files[1].with_name("mmproj-F32.gguf"), tmp_path)
        assert "image" in server.openai.models.list().data[0].architecture["input_modalities"]
        assert chat(server, user(CAT))[0] == chat(server, user(""))[0] + TOKENS


def rendered(folder, template, *messages):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    checkpoint = open_checkpoint(folder)
    chat = ChatFormat(
        checkpoint.tokenizer, lambda: find_encoder(checkpoint, trace(checkpoint).graph)
    )
    prompt = chat.prompt(ChatCompletions({"messages": list(messages)}).ask.source)
    tokens = prompt.tokens
    for image in reversed(prompt.images.images):
        tokens[image.start : image.end] = b"@"
    return checkpoint.tokenizer.decode(tokens)


def test_a_template_that_reads_only_lists_of_parts_loses_no_text(files, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
        "{{ '<|image_pad|>' if p['type'] == 'image' else p['text'] }}{% endfor %};{% endfor %}"
    )
    messages = {"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}
    folder = shutil.copytree(files[0], tmp_path / "copy")
    assert (
        rendered(folder, template, *messages, user("a", CAT, "\nb"))
        == "user:One;assistant:Two;user:a@\nb;"
    )


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published templates")
@pytest.mark.parametrize(
    ("name", "template", "shown"),
    [
        ("qwen35", "qwen3.6", "<tool_response>\nSeen:<|vision_start|>@<|vision_end|>\n</tool_"),
        ("gemma4moe", "gemma4", "<tool_response|><|image>@<image|>"),
    ],
)
def test_published_templates_place_a_tools_image_themselves(tmp_path, name, template, shown):
    result = user("Seen:", CAT) | {"role": "tool", "tool_call_id": "c1"}
    messages = user(DOG, "Look."), {"role": "assistant", "tool_calls": [CALL]}, result
    text = (PUBLISHED / "templates" / f"{template}.jinja").read_text()
    assert shown in rendered(tiny_vision_model(tmp_path, name)[0], text, *messages)
