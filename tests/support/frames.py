"""Fixed frames for the workbench, and its screen as text."""

from dataclasses import replace

from mag import bench
from mag.engine.status.governor import GovernorStatus, Limits
from mag.engine.status.preview import Markers, OutputPreview
from mag.engine.status.snapshot import (
    Bandwidths,
    MemoryStatus,
    ModelStatus,
    Progress,
    SessionStatus,
    Snapshot,
)
from mag.hardware import Cpu, Disk, Gpu, Machine, Reading, Readings
from mag.hardware.cpu import Cache, NumaNode, Socket
from mag.kernels.tuner.progress import TaskProgress, TuningProgress
from mag.tui.frame import AgentStatus, Benches, Fit, Fits, Frame, Installed, LogEntry, Moment, Page
from tests.support.history import reports

MIB, GIB, NOW = 1 << 20, 1 << 30, 10_000.0

CPU = Cpu(
    "Example CPU 9000",
    "x86_64",
    ("avx512_vnni", "avx2"),
    16,
    None,
    (Socket(0, 16, 32, (Cache("L2", MIB, 16), Cache("L3", 32 * MIB, 2))),),
    (NumaNode(0, "0-31", 64 * GIB),),
)
GPU = Gpu(
    0, "NVIDIA GeForce RTX 5090", "GPU-0", "0000:01:00.0", "sm_120", 32 * GIB,
    False, False, 575.0, 5, 16, (), 0,
)  # fmt: skip
DISK = Disk("/srv/models", 2000 * GIB, 700 * GIB, "ext4", "/dev/nvme0n1p2", "Example 990", False)
MACHINE = Machine("Linux 6.8", CPU, 64 * GIB, 64 * GIB, (GPU,), "590.44", DISK)
READINGS = Readings(
    Reading(0.09, 11 * GIB, 64 * GIB, None, None), (Reading(0.79, 29000 * MIB, 32 * GIB, 74, 412),)
)
TUNING = TuningProgress(
    "running",
    done=1,
    total=3,
    seconds_used=21.0,
    seconds_budget=60.0,
    tasks=(
        TaskProgress("experts 2048x512 q4", "1x1", 0.41, 12, 12, 31.5, 22.4, 0.83),
        TaskProgress("linear 8192x2048 q4", "1x512", 0.22, 3, 16, 1410.0, 1395.0, 0.12),
        TaskProgress("attention k8v4", "4x1", 0.08, 0, 9),
    ),
)
MODEL = ModelStatus(
    "example/Coder-35B",
    "ready",
    True,
    "qwen35moe",
    "Q4_K_M",
    32768,
    21000 * MIB,
    tuning_enabled=True,
)


def session(id, agent, state, prompt, cached, **more):
    tokens = {"prompt_tokens": prompt, "cached_tokens": cached, "prefilled_tokens": prompt}
    usual = {"since": NOW - 8, "context_tokens": prompt + 212, "own_bytes": 650 * MIB}
    return SessionStatus(str(id), agent, state=state, **tokens | usual | more)


def reply(text):
    tail = OutputPreview(Markers("think", (("</think>", "say"), ("<tool_call>", "tool"))))
    tail.add(text)
    return dict(zip(("output", "parts"), tail.read(), strict=True))


def run(started, speed):
    rows = tuple(
        {"depth": depth, "sessions": 1, "prefill_tok_s": 40 * rate, "decode_tok_s": rate}
        for depth, rate in ((512, speed), (32768, 0.8 * speed))
    )
    setup = bench.RunSetup(
        MODEL.id, device="RTX 5090", settings={"weights": "Q4_K_M", "kv": "k8v4"}
    )
    columns = bench.WORKLOADS["speed"].columns[:4]
    return bench.Run(
        str(started), "speed", started, 9.0, "done", {"sessions": 1}, setup, columns, rows
    )


SESSIONS = (
    session(
        1, "coder", "decode", 91_288, 90_375,
        turn=37, output_tokens=212, shared_bytes=412 * MIB, own_bytes=1495 * MIB,
        time_to_first_token=0.18, tokens_per_second=138.0,
        queue_seconds=0.02, prefill_seconds=0.16, decode_seconds=1.54,
        drafter="suffix", drafted_tokens=120, accepted_tokens=94, draft_gain=1.6,
        speeds=(120, 140, 141, 0, 0, 0, 139, 141, 120, 118, 119, 138),
        **reply(
            "The retry test fails only when the clock moves between the two reads.\n</think>\n\n"
            "I'll compute the deadline once.\n<tool_call>\n<function=edit_file>\n"
            "<parameter=path>\nclient/retry.py\n</parameter>\n<parameter=new>\ndeadline = time.mon"
        ),
    ),
    session(2, "reviewer", "prefill", 36_000, 18_000, prefilled_tokens=23_040),
    session(3, "tests", "paused", 22_400, 21_500, time_to_first_token=12.2, speeds=(70, 60, 0, 0)),
    session(4, "docs", "resting", 9_100, 0, since=NOW - 250, time_to_first_token=1.1),
)  # fmt: skip
STATES = {20: "queued", 31: "decode", 42: "paused", 50: "prefill", 58: "decode"}  # of a crowd
CROWD = tuple(
    session(
        n, f"{('claude-code', 'codex', 'opencode', 'pi')[n % 4]}{n}", STATES.get(n, "resting"),
        4000 + n * 7919 % 90_000, 3000 if n != 31 else 41,
        person=("ana", "ben", "cy")[n % 3], model=MODEL.id, since=NOW - 3000 + 49 * n,
        time_to_first_token=0.2 + n / 4, tokens_per_second=69.0 * (STATES.get(n) == "decode"),
        speeds=(60, 70, 69) * (STATES.get(n) == "decode"), output_tokens=212,
        queue_seconds=3.2, prefill_seconds=4.75, decode_seconds=3.1,
        cache_miss="differs at token 41, in the system message" * (n == 31),
        **reply("</think>The deadline is now computed once.\nI'll run the test again."),
    )
    for n in range(60)
)  # fmt: skip
MEMORY = MemoryStatus(
    weights=21000 * MIB,
    own=2600 * MIB,
    shared=412 * MIB,
    evictable=2900 * MIB,
    scratch=1200 * MIB,
    held=28112 * MIB,
    limit=30 * GIB,
)


PAGE = Page(
    Benches(runs=(run(9000.0, 250.0), run(5000.0, 200.0), run(1000.0, 100.0))),
    (Installed(MODEL.id, 21 * GIB), Installed("example/Small-2B:Q8_0", 2 * GIB)),
    Fits(
        "for 1 agent at 32,768 tokens",
        {
            MODEL.id: Fit("yes", "~22.4 GiB", "250"),
            "example/Small-2B:Q8_0": Fit("yes", "~3.1 GiB", "~610"),
            "smollm2-135m": Fit("to 8.2k", "~420 MiB", "~2,100"),
        },
    ),
    (
        AgentStatus("codex", True, "npm install -g codex", 16384, ("~/.codex/config.toml",)),
        AgentStatus("hermes", False, "pipx install hermes-agent", 64000),
    ),
    (
        LogEntry(NOW - 60, "info", "loaded example/Coder-35B"),
        LogEntry(NOW - 30, "warning", "a constraint failed: ValueError"),
        LogEntry(NOW - 5, "info", "coder: 91288 tokens in (90375 cached), 212 out in 1.7 s, stop"),
    ),
    reports(),
)
HISTORY = tuple(
    Moment(140.0 * (n % 20 > 4), Reading(0.8, None, None, 60 + n // 4, 100 + 300 * (n % 20 > 4)))
    for n in range(60)
)


def frame(*models, **changes):
    usual = Snapshot(NOW, NOW - 8040, "ok", None, "triton", "cuda:0", "k8v4", models)
    page = PAGE if models else Page(Benches(), (), None, PAGE.agents, ())
    endpoint = "http://127.0.0.1:10100/v1"
    return Frame(replace(usual, **changes), MACHINE, READINGS, endpoint, page=page, history=HISTORY)


FRAMES = {
    "no_model": frame(backend="", device=""),
    "downloading": frame(
        replace(MODEL, state="downloading", progress=Progress(5 * GIB, 20 * GIB, 40))
    ),
    "failed": frame(replace(MODEL, state="failed", error="it needs 20.6 GiB, and 8 GiB are free")),
    "ready": frame(MODEL),
    "busy": frame(
        replace(MODEL, tuning=TUNING),
        sessions=SESSIONS,
        memory=MEMORY,
        tokens_per_second=138.0,
        bandwidths=Bandwidths(61e9, 6.8e9, 1650e9, 52e9),
    ),
    "throttled": frame(
        MODEL,
        sessions=SESSIONS,
        memory=MEMORY,
        tokens_per_second=138.0,
        limits=Limits(80, 83, 400, 30 * GIB),
        governor=GovernorStatus(0.62, "power", celsius=74, watts=401, joules_per_token=2.9),
    ),
}
TEAM = (
    replace(MODEL, pinned=True, adapters=("reviewer",)),
    replace(MODEL, id="example/Small-2B:Q8_0", state="unloaded", default=False),
)
FRAMES["crowded"] = replace(
    frame(*TEAM, sessions=CROWD, memory=MEMORY, tokens_per_second=138.0),
    page=replace(
        PAGE,
        bench=Benches(
            runs=(
                replace(run(9000.0, 120.0), state="disturbed", other_requests=3),
                run(50.0, 250.0),
            )
        ),
    ),
)
FRAMES["personal"] = replace(
    frame(*TEAM, sessions=CROWD[1::3], memory=MEMORY, tokens_per_second=138.0),
    page=Page(),
    person="ben",
)


class FixedSource:
    owns_server = True

    def __init__(self, frame):
        self.frame, self.sent = frame, []

    def read(self, topic=None):
        return self.frame

    def send(self, command):
        self.sent.append(command)


def screen_text(app):
    strips = app.screen._compositor.render_strips()
    return "\n".join(strip.text.rstrip() for strip in strips) + "\n"
