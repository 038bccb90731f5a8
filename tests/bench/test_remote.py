import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mag.bench import WORKLOADS, Benchmark, Remote, to_json
from mag.errors import MagError
from mag.server import ServerOptions, ServerThread

WORD = {"choices": [{"delta": {"content": "word"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}


def benchmark(target, name="speed", **given):
    return Benchmark(WORKLOADS[name], WORKLOADS[name].parse(given), target)


@pytest.fixture(scope="module")
def url(engine):
    with ServerThread(engine, ServerOptions(port=0, api_key="sesame")) as server:
        yield server.url


@contextlib.contextmanager
def other_server(answer):
    """`answer` gives the chunks of a reply to a request's body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "other"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()
            for chunk in answer(body):
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Remote(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "given", "key"),
    [
        ("speed", {"depth": 400, "sessions": 2, "tokens": 8}, "prefill_tok_s"),
        ("prose", {"depth": 400, "tokens": 8}, "prompt_tokens"),
        ("agents", {"depth": 1200, "sessions": 2, "tokens": 8}, "bytes_per_agent"),
        ("recall", {"depth": 600, "questions": 3}, "prompt_tokens"),
    ],
)
def test_mag_is_measured_over_http_and_its_key_is_not_stored(url, name, given, key):
    job = benchmark(Remote(f"{url}/v1/", api_key="sesame"), name, **given)
    run = job.run()
    (row,) = run.rows
    assert list(row) == [column.key for column in run.columns] and row[key] > 0
    assert (run.setup.model, run.setup.settings["kv"], job.progress.share) == ("tiny", "k8v8", 1)
    assert "sesame" not in to_json([run])


def test_what_another_server_does_not_tell_is_left_unknown():
    def answer(body):
        tokens = sum(5 + len(message["content"]) // 4 for message in body["messages"])
        return [WORD, END, {"usage": {"prompt_tokens": tokens, "completion_tokens": 1}}]

    with other_server(answer) as target:
        (agents,) = benchmark(target, "agents", sessions=2).run().rows
        (prose,) = benchmark(target, "prose", depth=100_000).run().rows
    assert agents["cached"] is agents["bytes_per_agent"] is prose["decode_tok_s"] is None
    assert prose["prompt_tokens"] == pytest.approx(100_000, rel=0.01)


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([WORD, END], "no token counts"),
        ([WORD], "no whole streamed reply"),
        ([WORD, {"error": {"message": "out of\nmemory"}}], "out of memory"),
        (["nonsense"], "does not answer as OpenAI's API does"),
    ],
)
def test_a_reply_that_cannot_be_timed_is_an_error(chunks, cause):
    with other_server(lambda body: chunks) as target, pytest.raises(MagError, match=cause):
        benchmark(target).run()


def test_a_silent_server_does_not_hold_up_cancelling():
    asked, released = threading.Event(), threading.Event()

    def answer(body):
        asked.set()
        released.wait(60)
        return []

    with other_server(answer) as target, ThreadPoolExecutor(1) as pool:
        job = benchmark(target)
        running = pool.submit(job.run)
        assert asked.wait(30)
        job.cancel()
        assert running.result(30).state == "cancelled"
        released.set()


def test_a_server_s_refusal_is_passed_on(url):
    for target, given, cause in [
        (Remote(url), {}, "401.*--api-key"),
        (Remote(url, "large", "sesame"), {}, "does not serve large: it has tiny"),
        (Remote(url, api_key="sesame"), {"depth": 5000}, "400.*4096"),
    ]:
        with pytest.raises(MagError, match=cause):
            benchmark(target, **given).run()
    with pytest.raises(MagError, match="takes no --url"):
        benchmark(Remote(url), "quality")


@pytest.mark.parametrize("url", ["", "127.0.0.1:80", "http://[", "http://me:secret@127.0.0.1"])
def test_an_address_that_is_unsound_or_holds_a_secret_is_refused(url):
    with pytest.raises(MagError, match="--url") as refusal:
        Remote(url)
    assert "secret" not in str(refusal.value)


def test_the_load_goes_to_a_server_as_token_ids(url, engine, monkeypatch):
    monkeypatch.setattr("mag.bench.load.TOKEN_IDS", range(32, 127))
    target = Remote(url, api_key="sesame")
    [row] = benchmark(target, "load", depth=1000, sessions=3, tokens=6).run().rows
    assert row["cached"] == 0.9 and row["agent_tok_s"] > 0
    assert [session.turn for session in engine.snapshot.sessions[-3:]] == [5, 5, 5]
