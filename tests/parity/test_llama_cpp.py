"""mag and llama.cpp, reading the same GGUF file."""

import inspect
import json
import textwrap

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from bench import reference_model
from mag.formats import open_checkpoint
from tests.support.convert import convert, write_gguf
from tests.support.logits import PROSE, loaded, mean_kl, prose_tokens, reference_logits
from tests.support.models import FAMILIES, GRANITE, SMOLLM, real_model, tiny_model
from tests.support.oracles import llama_logits, llama_python, llama_tokens, llama_tool, run

pytestmark = pytest.mark.peer

CLEAR_LEAD = 1.0  # of the best logit over the second
TEXTS = {
    "prose": PROSE[:3000] + " It's 12345.678, THEY'LL say;\r\n\r\n  we've 1,000,000.  ",
    "code": inspect.getsource(textwrap)[:6000] + "\tif (x1<=0x2F) {\n\t\treturn   42;\n\t}\n\n",
    "emoji": "👩‍👩‍👧 🇯🇵 👍🏽 ❤️ ½² naïve cafe\u0301 "
    "你好、世界。 नमस्ते दुनिया مرحبا ٣٤ \u00a0x <|im_end|> a",
}


def assert_same_tokens(path):
    tokenizer = open_checkpoint(path).tokenizer
    text = "".join(TEXTS.values())
    assert tokenizer.encode(text, special=True) == llama_tokens(path, text)


def assert_same_choices(measured, path, tokens, least_clear):
    """Both sides round activations to 8 bits, as they do when serving."""
    theirs = llama_logits(path, tokens)
    with loaded(path, activations="auto") as model:
        ours = model.logits(tokens)
    best = theirs.topk(2)
    clear = best.values[:, 0] - best.values[:, 1] > CLEAR_LEAD
    same = ours.argmax(-1) == best.indices[:, 0]
    measured("KL", mean_kl(theirs, ours))
    measured("same at all positions", same.float().mean().item())
    assert measured("clear positions", int(clear.sum())) >= least_clear
    assert same[clear].all()


@pytest.fixture(scope="module")
def smollm_f16(tmp_path_factory):
    llama_tool("llama-quantize")
    return convert(real_model(SMOLLM), tmp_path_factory.mktemp("gguf") / "f16.gguf", pre="smollm")


@pytest.mark.weights
def test_llama_cpp_answers_from_a_converted_model(smollm_f16):
    question = "-p", "What is the capital of France?", "--single-turn", "--jinja"
    options = "-n", "16", "-c", "256", "--temp", "0", "-t", "1"
    assert "Paris" in run(llama_tool("llama-completion"), "-m", smollm_f16, *question, *options)


@pytest.mark.weights
def test_a_real_model_at_q4_k_m(tmp_path, measured, smollm_f16):
    llama_python()
    path = tmp_path / "Q4_K_M.gguf"
    run(llama_tool("llama-quantize"), smollm_f16, path, "Q4_K_M", "2")
    assert_same_tokens(path)
    assert_same_choices(measured, path, prose_tokens(path, 256), least_clear=100)


@pytest.mark.weights
def test_granites_tokenizer(tmp_path):
    llama_tool("llama-tokenize")
    for file in real_model(GRANITE).glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    assert_same_tokens(convert(tmp_path, tmp_path / "vocabulary.gguf", pre="refact"))


def test_the_small_reference_model(tmp_path, measured):
    llama_python()
    path = tmp_path / "reference.gguf"
    reference_model.write(path, reference_model.SMALL)
    assert_same_tokens(path)
    assert_same_choices(measured, path, prose_tokens(path, 256), least_clear=50)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models_in_float(tmp_path, measured, family):
    path = tiny_model(
        tmp_path,
        family,
        kind="F32",
        settings={"linear_num_value_heads": 6} if "qwen35" in family else {},
    )
    tokens = prose_tokens(path, 256)
    theirs = llama_logits(path, tokens)
    with loaded(path) as model:
        assert measured("KL", mean_kl(theirs, model.logits(tokens))) < 0.002


def test_q4_1(tmp_path, measured):
    path = tiny_model(tmp_path, "qwen3", kind="Q4_1")
    assert_same_choices(measured, path, prose_tokens(path, 256), least_clear=30)


def test_shards_from_llama_gguf_split(tmp_path):
    path = tiny_model(tmp_path, "qwen35moe")
    run(llama_tool("llama-gguf-split"), "--split-max-tensors", "9", path, tmp_path / "part")
    first, *others = sorted(tmp_path.glob("part-*.gguf"))
    assert others and reference_logits(first, [1, 2, 3]).equal(reference_logits(path, [1, 2, 3]))


def trained(pre_tokenizer, **options):
    """A vocabulary whose merges cross word boundaries, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False, **options)
    lines = [*textwrap.wrap(TEXTS["prose"], 70), *TEXTS["code"].splitlines(keepends=True)]
    tokenizer.train_from_iterator([*lines, *[TEXTS["emoji"], TEXTS["prose"][-60:]] * 9], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def vocabulary_file(path, **tokenizer):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    return write_gguf(path, {"general.architecture": "llama", **metadata})


@pytest.mark.parametrize(
    "pre", ["gpt-2", "smollm", "refact", "starcoder", "llama-bpe", "llama3", "qwen2", "qwen35"]
)
def test_each_pre_tokenizer(tmp_path, pre):
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(spelling, initial_alphabet=spelling.alphabet())
    path = vocabulary_file(
        tmp_path / "vocabulary.gguf",
        model="gpt2",
        pre=pre,
        tokens=[*tokens, "<|im_end|>"],
        token_type=[1] * len(tokens) + [3],
        merges=[" ".join(merge) for merge in merges],
    )
    assert_same_tokens(path)


def test_sentence_piece(tmp_path):
    pieces, _ = trained(pre_tokenizers.Metaspace(), limit_alphabet=70)
    tokens = ["<unk>", "<s>", "<|im_end|>", *(f"<0x{b:02X}>" for b in range(256)), *pieces]
    path = vocabulary_file(
        tmp_path / "vocabulary.gguf",
        model="llama",
        tokens=tokens,
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(pieces),
        scores=[-float(rank) for rank in range(len(tokens))],
    )
    assert_same_tokens(path)
    tokenizer = open_checkpoint(path).tokenizer
    assert tokenizer.decode(tokenizer.encode(TEXTS["emoji"], special=False)) == " " + TEXTS["emoji"]
