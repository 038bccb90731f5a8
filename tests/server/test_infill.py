"""Code completion: each family's prompt, and the routes that editors call."""

from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers

from mag.chat.infill import Gap, InfillFormat, LineLimits, Snippet
from mag.engine import InvalidRequestError, PromptTooLongError
from mag.formats import open_checkpoint
from mag.formats.config import Config
from mag.formats.tokenizer import Tokenizer
from tests.support.chat import chat_tokenizer
from tests.support.models import GRANITE, VOCABULARY, byte_tokenizer, real_model, tiny_model
from tests.support.serving import cached_tokens, complete, events, real_server, text_of

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
CODE = {"input_prefix": "def f():\n", "prompt": "  re", "input_suffix": "\nf()"}
VIM = {  # what llama.vim sends beside the text
    **{"id_slot": 0, "stop": [], "top_k": 40, "top_p": 0.9, "cache_prompt": True},
    **{"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500},
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached", "absent/x"],
}


def format_of(tokenizer, **settings):
    config = Config("model.gguf", {f"tokenizer.ggml.{k}_token_id": v for k, v in settings.items()})
    checkpoint = SimpleNamespace(config=config)
    return InfillFormat(SimpleNamespace(id="m", tokenizer=tokenizer, checkpoint=checkpoint))


def having(*special):
    return chat_tokenizer("", ("<|endoftext|>", *special))


def rendered(tokenizer, gap=Gap("P", "S"), **settings):  # noqa: B008
    return tokenizer.decode(format_of(tokenizer, **settings).prompt(gap, 4096).tokens)


@pytest.mark.parametrize(
    "marks",
    [
        QWEN,
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
        ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ],
)
def test_known_spellings_are_found_and_never_read_from_users_text(marks):
    tokenizer, text = having(*marks), "".join(marks) + "<|endoftext|>"
    assert rendered(tokenizer) == "{}P{}S{}".format(*marks)
    tokens = format_of(tokenizer).prompt(Gap(text, text, (Snippet(text, text),)), 4096).tokens
    special = [tokenizer.decode([t]) for t in tokens if t in tokenizer.special.values()]
    assert special == list(marks)


def test_mistrals_suffix_comes_first_even_where_a_file_names_a_middle():
    tokenizer = having("[PREFIX]", "[MIDDLE]", "[SUFFIX]")
    tokenizer.add_bos = True
    named = {
        role: tokenizer.special[f"[{role.upper()}]"] for role in ("prefix", "suffix", "middle")
    }
    assert rendered(tokenizer) == rendered(tokenizer, **named) == "<|endoftext|>[SUFFIX]S[PREFIX]P"


def test_a_gguf_file_may_name_the_tokens():
    tokenizer = having("<a>", "<b>", "<c>", *QWEN)
    a, b, c = map(tokenizer.special.get, ("<a>", "<b>", "<c>"))
    assert rendered(tokenizer, fim_pre=a, fim_suf=b, fim_mid=c) == "<a>P<b>S<c>"
    assert rendered(tokenizer, fim_pre=a, fim_suf=b, fim_mid=10**6) == "{}P{}S{}".format(*QWEN)
    with pytest.raises(InvalidRequestError, match="no fill-in-the-middle tokens"):
        format_of(having(*QWEN[:2]))


def test_code_llama_has_a_space_only_before_the_prefix_and_its_plain_tokens_are_guarded():
    pieces = [
        "<0x00>",
        *"▁aPS<>REUFMID",
        "▁<",
        "▁<P",
        "▁<PR",
        "▁<PRE",
        "▁<PRE>",
        "▁<SUF>",
        "▁<MID>",
    ]
    merges = [(piece[:-1], piece[-1]) for piece in pieces[-7:-2]]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(" ", "▁"), normalizers.Prepend("▁")]
    )
    tokenizer = Tokenizer(backend, byte_level=False)
    assert rendered(tokenizer) == " <PRE> P <SUF>S <MID>"
    assert tokenizer.encode("<PRE>", special=False) == [vocabulary["▁<PRE>"]]
    tokens = format_of(tokenizer).prompt(Gap("<PRE>", " <PRE>"), 99).tokens
    assert tokens.count(vocabulary["▁<PRE>"]) == 1
    assert tokenizer.decode(tokens) == " <PRE> <PRE> <SUF> <PRE> <MID>"


def test_snippets_come_first_as_the_files_of_a_repository():
    gap, own = Gap("P", "S", (Snippet("a.py", "A\n"),)), "{}P{}S{}".format(*QWEN)
    files = "<|repo_name|>project\n<|file_sep|>a.py\nA\n<|file_sep|>untitled\n"
    assert rendered(having(*QWEN, "<|repo_name|>", "<|file_sep|>"), gap) == files + own
    assert rendered(having(*QWEN), gap) == "a.py\nA\n\n" + own
    with pytest.raises(PromptTooLongError):
        rendered(having(*QWEN), Gap("", "", (Snippet("", "x y" * 10**6),)))


@pytest.mark.parametrize("size", [1, 3, 99])
def test_a_reply_ends_at_a_line_with_less_indentation(size):
    limits, text = LineLimits(2, 0), "a\n  b\n\t\tc\n d\n  e"
    parts = [limits.push(text[at : at + size]) for at in range(0, len(text), size)]
    assert "".join(parts) == "a\n  b\n\t\tc\n " and limits.reached


def test_a_reply_that_is_late_ends_at_its_next_line_break():
    limits = LineLimits(0, 1, iter([10, 10.5, 12, 13]).__next__)
    reached = [(limits.push(text), limits.reached) for text in ("a", "\n", "b", "\n", "c")]
    assert reached == [("a", False), ("\n", False), ("b", False), ("\n", True), ("", True)]


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def server(request, tmp_path_factory):
    settings = {"vocab_size": VOCABULARY + 4}
    path = tiny_model(tmp_path_factory.mktemp("model"), request.param, "hf", settings=settings)
    backend = byte_tokenizer()
    backend.add_special_tokens([AddedToken(text) for text in (*QWEN, "<|file_sep|>")])
    backend.save(str(path / "tokenizer.json"))
    with real_server(path) as server:
        yield server


def infill(server, **fields):
    response = server.http.post("/infill", json=CODE | {"n_predict": 8} | fields)
    assert response.status_code == 200, response.text
    return list(events(response.iter_lines())) if fields.get("stream") else response.json()


def test_both_routes_ask_what_a_raw_prompt_with_the_tokens_does(server):
    expected = text_of(complete(server, "{}def f():\n  re{}\nf(){}".format(*QWEN)))
    assert text_of(complete(server, "def f():\n  re", suffix="\nf()")) == expected
    assert text_of(complete(server, "", suffix="x")) == text_of(
        complete(server, "{}{}x{}".format(*QWEN))
    )
    reply = infill(server, temperature=0, n_probs=2)
    assert (reply["content"], reply["stop_type"], reply["tokens_predicted"]) == (
        expected,
        "limit",
        8,
    )
    assert reply["timings"]["prompt_n"] + reply["timings"]["cache_n"] == reply["tokens_evaluated"]
    assert reply["timings"]["predicted_per_second"] > 0
    scores = reply["completion_probabilities"]
    assert [one["top_logprobs"][0]["id"] for one in scores] == [one["id"] for one in scores]
    parts = infill(server, temperature=0, stream=True)
    assert "".join(part["content"] for part in parts) == expected
    assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
    picked = {"content": expected, "timings/prompt_n": 1, "truncated": False, "tokens_cached": 27}
    assert infill(server, **VIM) == picked
    assert [one["index"] for one in infill(server, n_cmpl=2)] == [0, 1]


def test_an_editor_warms_the_cache_and_then_pays_for_little_more_than_its_line(server):
    extra = [{"filename": "a.py", "text": "x = 1\n" * 40, "time": [1, 2]}]
    empty = dict.fromkeys(CODE, "")
    warm = infill(server, **empty, input_extra=extra, n_predict=0, samplers=[], t_max_predict_ms=1)
    assert (warm["content"], warm["tokens_predicted"]) == ("", 0)
    fields = {"input_extra": extra, "input_prefix": "y = 2\n" * 20}
    assert infill(server, **fields)["timings"]["cache_n"] >= warm["tokens_evaluated"] - 3
    assert (
        infill(server, **fields, prompt="  ret")["timings"]["prompt_n"] <= len("\n  ret\nf()") + 2
    )
    assert cached_tokens(complete(server, "z = 3\n" * 20 + "a", suffix="\n")) <= 1
    assert cached_tokens(complete(server, "z = 3\n" * 20 + "ab", suffix="\n")) >= 120


def test_where_a_reply_ends(server):
    def ending(**fields):
        reply = infill(server, n_predict=30, **fields)
        return reply["content"], reply["stop_type"], reply["stopping_word"]

    lines = {"guided_choice": ["a\n  b\nc\nd"]}
    assert ending(**lines, n_indent=2) == ("a\n  b\n", "limit", "")
    assert ending(**lines, t_max_predict_ms=1e-6) == ("a\n", "limit", "")
    assert ending(logit_bias={ord("c"): 100}, stop=["cc"]) == ("", "word", "cc")
    assert ending(logit_bias={VOCABULARY + 3: 100}) == ("", "eos", "")  # the next file
    assert ending(logit_bias={VOCABULARY + 3: 100}, ignore_eos=True)[1] == "limit"


def test_a_model_without_the_tokens_says_so(tmp_path):
    with real_server(tiny_model(tmp_path)) as server:
        for response in (server.http.post("/infill", json=CODE), complete(server, suffix="x")):
            assert response.status_code == 400
            assert "no fill-in-the-middle tokens" in response.json()["error"]["message"]


@pytest.mark.weights
def test_granites_prompt_is_what_its_own_tokenizer_makes():
    """Only the prompt: this model has the tokens, but was not trained on them."""
    from transformers import AutoTokenizer

    folder, gap = real_model(GRANITE), Gap("def f(x):\n    ", "\n\nprint(f(1))\n")
    text = f"<fim_prefix>{gap.prefix}<fim_suffix>{gap.suffix}<fim_middle>"
    tokens = format_of(open_checkpoint(folder, "none").tokenizer).prompt(gap, 99).tokens
    assert tokens == AutoTokenizer.from_pretrained(folder)(text).input_ids
