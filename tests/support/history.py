"""A made-up month of requests."""

import random
import tempfile
from datetime import date, datetime, timedelta
from pathlib import Path

from mag.history.record import ErrorRecord, RequestRecord
from mag.history.report import report
from mag.history.store import HistoryStore, Selection
from mag.history.writer import HistoryWriter

_SENDERS = (("ana", "claude-code"), ("ana", "pi"), ("ben", "codex"), ("cy", "opencode"), ("", "pi"))


def fill(store, last: date, *, metered=True, senders=_SENDERS):
    """Weekdays only, over the thirty days that end with `last`."""
    rng, writer = random.Random(0), HistoryWriter(store, 9999)
    for day in (last - timedelta(back) for back in range(30)):
        noon = datetime(day.year, day.month, day.day, 12).timestamp()
        for number, (person, agent) in enumerate(senders * (day.weekday() < 5)):
            who = person and f"key {person}", person, agent
            for _ in range(rng.randint(1, 2 + 20 // (1 + number))):
                prompt, stamped = rng.randint(9000, 90000), person == "cy"
                record = RequestRecord(
                    noon,
                    *who,
                    rng.choice(["coder", "coder", "example/Small-2B-Instruct-GGUF:Q8_0"]),
                    prompt_tokens=prompt,
                    cached_tokens=41 if stamped else prompt - rng.randint(100, 4000),
                    output_tokens=rng.randint(50, 900),
                    queue_seconds=rng.random() ** 4,
                    load_seconds=12.0 * (rng.random() < 0.02),
                    prefill_seconds=6.0 if stamped else 0.3,
                    decode_seconds=3.0,
                    joules=rng.uniform(500, 2000) if metered else None,
                    miss_cause="differs" if stamped else "evicted" * (rng.random() < 0.05),
                )
                writer.add(record)
            if rng.random() < 0.1:
                writer.add_error(ErrorRecord(noon, rng.choice([429, 429, 500]), *who))
    writer.flush()


def reports(**options):
    """For the Usage screen's three periods, as of 31 March 2026."""
    with tempfile.TemporaryDirectory() as folder:
        store = HistoryStore(Path(folder) / "history.sqlite")
        fill(store, date(2026, 3, 31), **options)
        firsts = (datetime(2026, 3, day).timestamp() for day in (31, 25, 2))
        return tuple(report(store, Selection(since)) for since in firsts)
