"""The workbench and `mag status` on several devices and boxes, from made-up snapshots."""

import os
from dataclasses import replace

import pytest

from mag.cli.status import _print_status
from mag.engine import Snapshot
from mag.engine.commands import Limit
from mag.tui.app import Workbench
from tests.support.device_frames import several
from tests.support.frames import GIB, FixedSource, screen_text
from tests.tui.test_screens import SMALL, SNAPSHOTS, WIDE, look, settle

NEXT, BEFORE = "right_square_bracket", "left_square_bracket"
SCREENS = {
    "devices_2": (several(2), [NEXT, NEXT], SMALL),
    "devices_2_hardware": (several(2), ["2"], SMALL),
    "devices_8": (several(8, 2), [], SMALL),
    "devices_8_wide": (several(8, 2), [NEXT], WIDE),
    "devices_64": (several(64, 8), [], SMALL),
    "devices_64_listed": (several(64, 8), ["v", "end", "k"], SMALL),
}


@pytest.mark.parametrize("name", SCREENS)
async def test_snapshot(name):
    shown, keys, size = SCREENS[name]
    drawn, path = await look(shown, *keys, size=size), SNAPSHOTS / f"{name}.txt"
    if os.environ.get("MAG_TEST_ACCEPT"):
        path.write_text(drawn, encoding="utf-8")
    assert drawn == path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("shown", "keys", "command"),
    [
        (several(2), ["tab", "left"], Limit(95.0)),
        (several(2), [NEXT, NEXT, BEFORE, "tab", "left"], Limit(95.0, device="cuda:0")),
        (several(2), ["tab", "tab", "tab", NEXT, NEXT, "o"], Limit(power="off", device="cuda:1")),
        (several(8, 2), [NEXT, "shift+tab", "left"], Limit(memory=30.5 * GIB, box="box-1")),
        (several(8, 2), [NEXT, "L", "backspace", *"40", "enter"], Limit(40.0, box="box-1")),
        (several(8, 8), ["v", "j", "j", "tab", "left"], Limit(95.0, box="box-2")),
        (
            several(8, 2),
            ["v", "j", "j", "j", "escape", "tab", "tab", "tab", "right"],
            Limit(power=325.0, device="cuda:1", box="box-1"),
        ),
    ],
)
async def test_the_sliders_set_the_limits_of_what_is_chosen(shown, keys, command):
    app = Workbench(source := FixedSource(shown))
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press(*keys)
        await settle(pilot)
    assert source.sent == [command]


async def test_the_choice_goes_back_to_all_when_its_device_goes():
    app = Workbench(source := FixedSource(several(4)))
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press("v", "end")
        assert "Limits of cuda:3" in screen_text(app)
        for count, expected in ((2, "Limits of all devices"), (1, "Memory GPU0")):
            source.frame = several(count)
            await app.poll_once()
            await settle(pilot)
            assert expected in screen_text(app)
        assert "Sessions ─" in screen_text(app)


async def test_sessions_are_filtered_by_box_and_a_boxs_name_stays_text():
    assert "box-1/" not in await look(several(8, 2), *"/box-2", "enter", "z")
    shown = several(1, 1)
    devices = tuple(replace(device, box="[/x]\x1b[2J") for device in shown.snapshot.devices)
    drawn = await look(replace(shown, snapshot=replace(shown.snapshot, devices=devices)), NEXT)
    assert "Limits of [/x]␛[2J" in drawn and "\x1b" not in drawn


def test_status_lists_every_device_and_session_within_80_columns(capsys):
    shown = several(64, 8)
    snapshot = Snapshot.from_json(shown.snapshot.to_json())
    _print_status("http://127.0.0.1:10100", snapshot, shown.machine, shown.readings)
    summary, devices, sessions, _ = (
        part.splitlines() for part in capsys.readouterr().out.split("\n\n")
    )
    assert summary[0].endswith("64 devices in 8 boxes")
    assert "         box-8/cuda:5: power 300 W" in summary
    assert (len(devices), len(sessions)) == (65, 129)
    assert " ".join(devices[2].split()) == "box-1/cuda:1 20.5G 26.5G/30G 61°C 300 W 1 power"
    assert max(map(len, devices + sessions)) <= 80
