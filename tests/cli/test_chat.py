"""`mag chat` as a real process, against a scripted model behind a real server or a tiny one."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.support.models import tiny_model
from tests.support.processes import Terminal, mag, record_of, started, wait_for
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Served

REPLY = "I wonder.</think>It is **bold** \x1b]0;title\x07[a link](http://a.example)."


@pytest.fixture
def server():
    with ExitStack() as stack:
        yield Served.start(ScriptedEngine(REPLY, context=600), stack, api_key="k")


def options(server):
    return "chat", "--url", server.url, "--api-key", "k"


def test_each_turn_carries_the_earlier_ones_until_they_are_cleared(server):
    result = mag(*options(server), "--system", "Be brief.", input="One\nTwo\n/clear\nThree\n")
    assert result.returncode == 0 and result.stdout.count("It is **bold**") == 3
    assert "I wonder" not in result.stdout and "first token" in result.stderr
    second, third = server.engine.prompt_text(1), server.engine.prompt_text(2)
    assert (
        second.index("Be brief.")
        < second.index("One")
        < second.index("It is")
        < second.index("Two")
    )
    assert "Be brief." in third and "One" not in third


def test_a_terminal_gets_markdown_folded_reasoning_and_none_of_the_models_codes(server):
    with Terminal(*options(server)) as terminal:
        terminal.expect(">>>")
        terminal.press("Hi\r")
        terminal.expect("first token")
        terminal.expect("It is bold ␛]0;title␇[a link](http://a.example).")
        terminal.expect("reasoned for 2 words")
        assert b"\x1b]" not in terminal.raw and b"I wonder" not in terminal.raw
        terminal.press("/reasoning\r")
        terminal.expect("I wonder.")
        terminal.press("/bye\r")
        assert terminal.wait() == 0


@pytest.mark.parametrize("keys", ["\x1b[200~a\r\tb\x1b[201~\r", "a\r\tb\r", '"""a\r\tb"""\r'])
def test_a_paste_of_several_lines_is_one_message(server, keys):
    with Terminal(*options(server)) as terminal:
        terminal.expect(">>>")
        terminal.press(keys)
        terminal.expect("first token")
    assert len(server.engine.requests) == 1 and "user\na\n\tb<" in server.engine.prompt_text()


def test_ctrl_c_stops_the_reply_and_not_the_chat(server):
    server.engine.may_speak.clear()
    with Terminal(*options(server)) as terminal:
        terminal.expect(">>>")
        terminal.press("Lost\r")
        wait_for(server.engine.submitted.is_set)
        terminal.press("\x03")
        terminal.expect("stopped")
        wait_for(server.engine.cancelled.is_set)
        server.engine.may_speak.set()
        terminal.press("Next\r")
        terminal.expect("first token")
        terminal.press("/bye\r")
        assert terminal.wait() == 0 and "Lost" not in server.engine.prompt_text()


def test_a_wrong_key_and_a_flag_of_the_engine_are_refused(server):
    assert "wants a key" in mag("chat", "--url", server.url, input="Hi").stderr
    wrong = mag("chat", "--url", server.url, "--api-key", "wrong", input="Hi")
    assert "does not accept this key" in wrong.stderr
    assert "--kv cannot change" in mag(*options(server), "--kv", "f16", input="Hi").stderr


def test_without_a_server_it_runs_the_model_and_says_when_the_context_is_full(model):
    with Terminal("chat", model, "--context", 96, "--temperature", 0) as terminal:
        terminal.expect(">>>")
        terminal.press("Hi\r")
        terminal.expect("cut off, as the context is full")
        terminal.press("More\r")
        terminal.expect("no longer fits in the context of 96 tokens")
        terminal.press("/undo\r")
        terminal.expect("now has 0 turns")
        terminal.press("word " * 200 + "\r")
        terminal.expect("Send a shorter one")
        terminal.press("/bye\r")
        assert terminal.wait() == 0


def test_a_named_model_is_served_beside_the_default_and_never_mistaken_for_it(model, tmp_path):
    other = tiny_model(tmp_path, "granitemoe")
    with started("serve", model, "--no-tune", stdin=subprocess.DEVNULL) as server:
        port = ("--port", record_of(server).port)
        wrong = mag("chat", "no-such-model", *port, input="Hi")
        assert wrong.returncode == 1 and "there is no model" in wrong.stderr and not wrong.stdout
        result = mag("chat", other.name, *port, "--max-tokens", 3, input="Hi", cwd=tmp_path)
        assert result.returncode == 0 and "3 tokens" in result.stderr
        listed = mag("ps", *port).stdout.splitlines()
        assert [line.split()[0] for line in listed[1:]] == ["tiny-llama", "tiny-granitemoe"]
        assert "no longer fits" not in (long := mag("chat", *port, input="word " * 9000)).stderr
        assert long.returncode == 1 and "Send a shorter one" in long.stderr
