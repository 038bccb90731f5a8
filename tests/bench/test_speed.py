import pytest

from mag.bench import speed
from mag.errors import MagError
from mag.kernels.runtime.executor import Executor


def test_sessions_read_their_own_prompts_and_then_decode_random_tokens_together(
    engine, monkeypatch
):
    steps, run = [], Executor.run

    def noted(executor, rows, shape):
        steps.append([tuple(row.tokens) for row in rows])
        run(executor, rows, shape)

    monkeypatch.setattr(Executor, "run", noted)
    results = speed.run(engine, "tiny", [200, 200], sessions=3, tokens=20)
    assert [(result.depth, result.sessions) for result in results] == [(200, 3)] * 2
    assert all(result.prefill_tok_s > 0 and result.decode_tok_s > 0 for result in results)
    second = steps.index(steps[-1]) + 1
    prefill, decode = steps[second:-20], steps[-20:]
    chunks = [row for rows in prefill for row in rows if row]
    assert sum(map(len, chunks)) == 600 and len(set(chunks)) == len(chunks)
    assert {len(rows) for rows in decode} == {3}
    assert len({row for rows in decode for row in rows}) > 40
    assert decode == steps[second - 20 : second]
    assert engine.snapshot.totals.cached_tokens == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(([4000], 1), "depth 4000"), (([0], 1), "depth 0"), (([9], 5), "sessions")],
)
def test_what_cannot_be_measured_is_refused(engine, arguments, cause):
    with pytest.raises(MagError, match=cause):
        speed.run(engine, "tiny", *arguments)
