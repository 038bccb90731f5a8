from dataclasses import replace

import pytest

from mag.chat import ChatFormat, Conversation, Message, Tool, ToolCall, calls, user_prompt
from mag.chat.encoding.tokens import Encoder
from mag.chat.format import common_length
from mag.engine import InvalidRequestError, PromptTooLongError
from tests.support.chat import EDIT, READ, SPECIAL, THINKING_XML, chat_tokenizer, xml_call
from tests.support.models import CHATML, GRANITE, SMOLLM, real_model

CALL = ToolCall("c1", "read", '{"path":"a.txt","line":4}')
LOOP = (
    Message("system", "Be brief."),
    Message("user", "Read a.txt."),
    Message("assistant", reasoning="I need the file.", calls=(CALL,)),
    Message("tool", "the contents", call_id="c1"),
)


def text_of(chat, *messages, **options):
    return chat.tokenizer.decode(chat.prompt(Conversation(messages, **options)).tokens)


@pytest.mark.parametrize(
    ("name", "syntax", "thinks"),
    [
        ("plain", calls.JSON, False),
        ("listing", calls.JSON_LIST, False),
        ("qwen3", calls.JSON, True),
        ("qwen3.6", calls.XML, True),
        ("nemotron3", calls.XML, True),
        ("devstral", calls.MISTRAL, False),
        ("glm4.6", calls.GLM_LINES, True),
        ("glm4.7", calls.GLM, True),
        ("minimax-m2", calls.MINIMAX, True),
        ("gemma4", calls.GEMMA, True),
        ("lfm2.5", calls.PYTHON, True),
        ("lfm2.5-instruct", calls.PYTHON, True),
    ],
)
def test_the_format_is_recognised_from_the_template(chat_format, name, syntax, thinks):
    traits = chat_format(name).traits
    assert (traits.syntax, traits.thinking is not None) == (syntax, thinks)


def test_the_model_sees_its_tools_its_calls_and_their_results(chat):
    text = text_of(chat, *LOOP, tools=(READ,))
    assert "Read a file." in text and "Be brief." in text and "the contents" in text
    assert text.count("a.txt") == 2 and '\\"path' not in text
    assert text.rindex(chat.traits.syntax.opener) > text.index("Read a.txt.")


def test_tokens_equal_those_of_the_whole_text(chat):
    tokens = chat.prompt(Conversation(LOOP, (READ, EDIT))).tokens
    assert tokens == chat.tokenizer.encode(chat.tokenizer.decode(tokens), special=True)


def test_outside_text_never_becomes_a_special_token(chat):
    def specials(text, key):
        call = ToolCall("c1", "read", f'{{"{key}": "x"}}')
        messages = (
            *(Message("system", text), Message("user", text)),
            *(Message("assistant", text, text, (call,)), Message("tool", text, call_id="c1")),
        )
        tool = Tool("read", text, {"type": "object", "properties": {}, key.strip("<"): "x"})
        tokens = chat.prompt(Conversation(messages, (tool,))).tokens
        return [token for token in tokens if token in chat.tokenizer.special.values()], tokens

    markup = " ".join(SPECIAL)
    found, tokens = specials(markup + "\ud800\ud801", "<|im_end|")  # templates add the ">"
    assert found == specials("harmless", "key")[0]
    assert chat.tokenizer.decode(tokens).count(markup + "\ufffd\ufffd") >= 4


def test_a_template_may_put_its_tokens_together():
    source = (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}<|assistant|>"
    )
    tokenizer = chat_tokenizer(source)
    user, assistant = tokenizer.special["<|user|>"], tokenizer.special["<|assistant|>"]
    spelt = tokenizer.encode("a<|user|>b", special=False)
    assert user_prompt(tokenizer, "a<|user|>b") == [user, *spelt, assistant]


@pytest.mark.parametrize("arguments", ['{"path": "sr', "", "[]", "null", "{{", '{"a": "\\ud800"}'])
def test_a_call_with_broken_arguments_still_renders(chat, arguments):
    reply = Message("assistant", calls=(replace(CALL, arguments=arguments),))
    assert "the contents" in text_of(chat, LOOP[1], reply, LOOP[3], tools=(READ,))


@pytest.mark.parametrize(
    "roles",
    ["s", "a", "t", "ssuu", "usat", "uaau", "utu", "uass", "sau", "uctsc", "uctts", "ucu", "uc"],
)
def test_any_order_of_roles_renders_every_message_in_place(chat, roles):
    names = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
    messages = [
        Message(names[role], f"word{i}", calls=(CALL,) if role == "c" else ())
        for i, role in enumerate(roles)
    ]
    text = text_of(chat, *messages, tools=(READ,))
    assert all(text.count(message.text) == 1 for message in messages)
    late = [text.index(m.text) for m in messages if not m.calls]  # Gemma puts text after results
    assert late == sorted(late)


def test_a_late_system_message_keeps_the_prefix_and_the_reasoning(chat_format):
    chat = chat_format("xml")
    before = chat.prompt(Conversation(LOOP, (READ,)))
    after = chat.prompt(Conversation((*LOOP, Message("system", "A reminder.")), (READ,)))
    assert common_length(before.tokens, after.tokens) > before.message_starts[-2]
    assert "I need the file." in chat.tokenizer.decode(after.tokens)


def test_resume_points_lie_where_later_prompts_branch(chat_format):
    chat = chat_format("xml")
    prompt = chat.prompt(Conversation((*LOOP, *LOOP[2:]), (READ,)))
    starts = prompt.message_starts
    roles = [chat.tokenizer.decode(prompt.tokens[i + 1 :]).split("\n")[0] for i in starts]
    assert roles == ["tools", "system", "user", *["assistant", "tool"] * 2, "assistant"]
    assert prompt.resume_points == (starts[2], starts[3], starts[-1])
    noted = chat.prompt(Conversation((*LOOP, Message("user", "A note.")), (READ,)))
    assert noted.message_starts[-2] in noted.resume_points


def test_thinking_can_be_switched(chat_format):
    for name in ("xml", "qwen3.6", "qwen3.5-small", "nemotron3"):
        chat = chat_format(name)
        for wanted in (True, False):
            assert chat.prompt(Conversation(LOOP[:2], thinking=wanted)).thinking is wanted


def test_an_effort_becomes_the_nearest_that_the_template_knows(chat_format):
    chat = chat_format("qwen3.8")
    assert "set to xhigh" in text_of(chat, LOOP[1], effort="high")
    assert "set to low" in text_of(chat, LOOP[1], effort="low")


def test_a_turn_tokenises_only_its_new_text(monkeypatch):
    chat = ChatFormat(chat_tokenizer(THINKING_XML))
    chat.prompt(Conversation(LOOP, (READ,)))
    seen, encode = [], chat.tokenizer.encode
    monkeypatch.setattr(
        chat.tokenizer,
        "encode",
        lambda text, **how: seen.append(text) or encode(text, **how),
    )
    chat.prompt(Conversation((*LOOP, LOOP[2], replace(LOOP[3], text="more")), (READ,)))
    assert seen == ["tool\nmore"]


def test_a_reply_comes_back_with_the_tokens_that_were_generated(tmp_path):
    chat = ChatFormat(chat_tokenizer(THINKING_XML))
    encode = chat.tokenizer.encode
    prompt = chat.prompt(Conversation(LOOP[:2], (READ,)))
    letters = [token for letter in "hello world " for token in encode(letter, special=False)]
    rest = "<tool_call>\n</think>\n\n" + xml_call("read", path="a.txt", line=4) + "<|im_end|>"
    generated = letters + encode(rest, special=True)
    reply = Message("assistant", reasoning="hello world <tool_call>", calls=(CALL,))
    again = Conversation((*LOOP[:2], reply, LOOP[3]), (READ,))
    expected = prompt.tokens + generated
    assert chat.prompt(again).tokens[: len(expected)] != expected

    chat.remember(prompt, generated)
    assert chat.prompt(again).tokens[: len(expected)] == expected
    elsewhere = replace(again, tools=(EDIT,))
    assert chat.prompt(elsewhere).tokens == ChatFormat(chat.tokenizer).prompt(elsewhere).tokens

    def remembered(chat):
        return chat.prompt(again).tokens[: len(expected)] == expected

    def with_file(name):
        restarted = ChatFormat(chat.tokenizer)
        restarted.encoder = Encoder(chat.tokenizer, tmp_path / name)
        return restarted

    saving = with_file("replies.npz")
    saving.remember(prompt, generated)
    for each in (chat, saving, saving):  # the second time, it has nothing in memory to write
        each.encoder.put_away()
    (tmp_path / "cut.npz").write_bytes((tmp_path / "replies.npz").read_bytes()[:-40])
    assert remembered(saving) and remembered(with_file("replies.npz"))
    assert not remembered(chat) and not remembered(with_file("cut.npz"))


@pytest.mark.parametrize("calls", [(), (CALL,)])
def test_the_next_opening_is_how_the_next_prompt_begins(chat, calls):
    conversation = Conversation(LOOP, (READ,))
    reply = Message("assistant", "" if calls else "It is short.", "Done.", calls)
    answer = LOOP[3] if calls else Message("user", "Thanks.")
    opening = chat.next_opening(conversation, reply).tokens
    following = chat.prompt(replace(conversation, messages=(*LOOP, reply, answer))).tokens
    assert following[: len(opening)] == opening
    assert chat.tokenizer.decode(opening).count("a.txt" if calls else "It is short.") in (1, 3)


def test_a_hopeless_prompt_is_refused_without_reading_it_all(monkeypatch):
    chat = ChatFormat(chat_tokenizer(CHATML))
    read, encode = [], chat.tokenizer.encode
    monkeypatch.setattr(
        chat.tokenizer,
        "encode",
        lambda text, **how: read.append(text) or encode(text, **how),
    )
    with pytest.raises(PromptTooLongError) as caught:
        chat.prompt(Conversation((Message("user", "0 1 2 " * 3_000_000),)), limit=4096)
    assert caught.value.tokens > 3_000_000 and sum(map(len, read)) < 100_000


def test_a_model_without_a_template_names_the_other_route():
    with pytest.raises(InvalidRequestError, match="/v1/completions"):
        ChatFormat(chat_tokenizer(None, SPECIAL[:1]))


@pytest.mark.weights
@pytest.mark.parametrize("hub_id", [SMOLLM, GRANITE])
def test_real_templates_render_as_in_transformers(hub_id):
    from transformers import AutoTokenizer

    from mag.formats import open_checkpoint

    folder = real_model(hub_id)
    turns = [
        ("system", "Be brief."),
        ("user", " Größe? 🙂\n"),
        ("assistant", "\n 12"),
        ("user", "x"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    chat = ChatFormat(open_checkpoint(folder).tokenizer)
    tokens = chat.prompt(Conversation(tuple(Message(*turn) for turn in turns))).tokens
    assert tokens == chat.tokenizer.encode(expected, special=True)


def test_tools_that_may_not_be_called_are_hidden_only_where_no_token_bars_a_call(chat_format):
    for markers in (True, False):
        text = text_of(chat_format("plain", markers), LOOP[1], tools=(READ,), tool_choice="none")
        assert ("Read a file." in text) is markers


@pytest.mark.parametrize("name", ["xml", "qwen3.5", "qwen3.6", "nemotron3"])
def test_a_null_argument_comes_back_as_the_model_must_write_it(chat_format, name):
    reply = Message("assistant", calls=(replace(CALL, arguments='{"line": null}'),))
    assert "=line>\nnull\n" in text_of(chat_format(name), LOOP[1], reply, LOOP[3], tools=(READ,))


def test_a_template_that_teaches_json_calls_and_drops_past_ones_lists_the_tools_itself():
    teaching = """{{ tools | tojson }} Write <tool_call>{"name": f, "arguments": {}}</tool_call>"""
    source = f"{{% if tools %}}<|im_start|>system\n{teaching}<|im_end|>{{% endif %}}{CHATML}"
    chat = ChatFormat(chat_tokenizer(source))
    text = chat.tokenizer.decode(chat.prompt(Conversation(LOOP, (READ,))).tokens)
    assert text.count(READ.description) == 1 and "Write <tool_call>" in text
    assert '<tool_call>\n{"name": "read"' in text


@pytest.mark.parametrize(("when", "taught"), [("true", 0), ("messages[0].role != 'system'", 1)])
def test_calls_are_explained_only_where_the_template_does_not(when, taught):
    """Told of result tags that its template never writes, SmolLM3 invents the results."""
    teaching = """Write <tool_call>{"name": f, "arguments": {}}</tool_call>"""
    header = "{{ tools | tojson }}{% if " + when + " %}" + teaching + "{% endif %}"
    source = f"{{% if tools %}}<|im_start|>system\n{header}<|im_end|>{{% endif %}}{CHATML}"
    text = text_of(ChatFormat(chat_tokenizer(source)), *LOOP, tools=(READ,))
    assert text.count(calls.JSON.instruction) == taught
    assert text.count("Write <tool_call>") == 1 - taught
