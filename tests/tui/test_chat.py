"""Markdown that stays text, and the Chat screen against a scripted model behind a real server."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest
from textual.events import Key, Paste

from mag.tui.app import Workbench
from mag.tui.chat.conversation import command_in
from mag.tui.chat.markdown import MarkdownStream, render
from mag.tui.screens.view import TABS
from tests.support.frames import MODEL, FixedSource, frame, screen_text
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Served

DOCUMENT = """\
# Title

One *line*
and another.

1. first

2. second
   - inner

```python
def f():

    return 1
```
| a | b |
|---|---|
| 1 | 2 |

> quoted
The end."""
CHAT = str(TABS.index("chat") + 1)


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_streamed_text_ends_up_as_the_whole_one_does(step):
    stream, lines = MarkdownStream(40), []
    for end in range(0, len(DOCUMENT), step):
        lines += stream.advance(DOCUMENT[:end], whole=False)[0]
    assert step > len(DOCUMENT) or "Title" in lines[0].plain  # settled before the end
    settled, unsettled = stream.advance(DOCUMENT, whole=True)
    shown = [line.plain for line in (*lines, *settled) if line]
    assert shown == [line.plain for line in render(DOCUMENT, 40) if line] and not unsettled
    assert shown[:3] == ["Title", "One line", "and another."] and "    return 1" in shown


@pytest.mark.parametrize(
    "source",
    [
        "[click](http://a.example) ![x](http://a.example/x) <http://a.example>",
        "<div onclick=x>kept</div>",
        "[red]not markup[/red] [@click=app.quit]x[/]",
        "[hidden]: http://a.example",
    ],
)
def test_links_html_and_markup_show_as_they_were_written(source):
    [line] = render(source, 100)
    assert line.plain == source and not any(span.style.link for span in line.spans if span.style)


def test_no_control_code_gets_through_even_as_an_entity():
    shown = "".join(
        line.plain for line in render("\x1b[2J &#x202e; &#12; &#27;\n```\n\x9b\n```", 80)
    )
    assert shown.isprintable() and "␛[2J" in shown


def test_only_a_lone_word_after_a_slash_is_a_command():
    typed = ("/clear", "/quit ", "/set verbose", "/usr/bin is what?", "/no_think hi", " /clear")
    assert list(map(command_in, typed)) == ["/clear", "/bye", "/set", None, None, None]


@pytest.fixture
def engine():
    return ScriptedEngine("Let me see.</think>It is **so** [b]\x1b[2J.", context=600)


@pytest.fixture
def app(engine):
    with ExitStack() as stack:
        url = Served.start(engine, stack, api_key="k").url
        shown = frame(replace(MODEL, id=engine.served.id))
        yield Workbench(FixedSource(replace(shown, endpoint=f"{url}/v1", api_key="k")))


async def see(pilot, words):
    async with asyncio.timeout(120):
        while words not in screen_text(pilot.app):
            await pilot.pause(0.05)


async def test_turns_build_on_each_other_and_reasoning_unfolds(app, engine):
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press(CHAT, *"q1?", "ctrl+j", *"x", "enter")
        await see(pilot, "first token")
        assert "It is so [b]␛[2J." in (drawn := screen_text(app)) and "Let me see" not in drawn
        await pilot.press("ctrl+t")
        await see(pilot, "│ Let me see.")
        app.post_message(Paste("a\r\nb\x1b"))
        await see(pilot, "b␛")
        await pilot.press("enter", "escape", "1", CHAT)
        while screen_text(app).count("first token") < 2:
            await pilot.pause(0.05)
        assert all(part in engine.prompt_text() for part in ("q1?\nx", "It is **so**", "a\nb"))
        await pilot.press(*"/clear", "enter")
        await see(pilot, "Type a message")


async def test_ctrl_c_stops_the_reply_then_drops_the_draft_and_only_then_quits(app, engine):
    engine.may_speak.clear()
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press(CHAT, *"Hi", "enter", *"draft")
        assert await asyncio.to_thread(engine.submitted.wait, 120)
        await pilot.press("ctrl+c")
        await see(pilot, "stopped")
        assert await asyncio.to_thread(engine.cancelled.wait, 120) and "draft" in screen_text(app)
        await pilot.press("ctrl+c")
        assert "draft" not in screen_text(app) and "Quit" not in screen_text(app)
        await pilot.press("ctrl+c")
        await see(pilot, "leave the server running?")


async def test_keys_that_come_at_once_keep_their_order(app, engine):
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press(CHAT)
        for key in ("a", "ctrl+j", "b", "enter", "c"):
            app.post_message(Key(key, key if len(key) == 1 else None))
        await see(pilot, "first token")
        assert "user\na\nb<" in engine.prompt_text() and "│ c " in screen_text(app)


async def test_the_end_of_the_context_is_said(app):
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press(CHAT)
        app.post_message(Paste("word " * 900))
        await see(pilot, "word word")
        await pilot.press("enter")
        await see(pilot, "does not fit in the context of 600 tokens")
