"""mag and llama.cpp, reading the same GGUF file."""

import inspect
import json
import textwrap
import unicodedata

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from bench import reference_model
from mag.formats import open_checkpoint
from tests.support.configs import tiny_config
from tests.support.convert import convert, write_gguf
from tests.support.logits import (
    CLEAR_LEAD,
    PROSE,
    choices,
    loaded,
    mean_kl,
    prose_tokens,
    reference_logits,
)
from tests.support.models import (
    FAMILIES,
    GRANITE,
    SMOLLM,
    real_model,
    realistic_routing,
    tiny_model,
)
from tests.support.oracles import llama_logits, llama_python, llama_tokens, llama_tool, run

pytestmark = pytest.mark.peer

TEXTS = {
    "prose": PROSE[:3000] + " It's 12345.678, THEY'LL say;\r\n\r\n  we've 1,000,000.  ",
    "code": inspect.getsource(textwrap)[:6000] + "\tif (x1<=0x2F) {\n\t\treturn   42;\n\t}\n\n",
    "emoji": "👩‍👩‍👧 🇯🇵 👍🏽 ❤️ ½² naïve cafe\u0301 "
    "你好、世界。 नमस्ते दुनिया مرحبا ٣٤ \u00a0x <|im_end|> a",
}


def assert_same_tokens(path, *, marks=True):
    tokenizer, text = open_checkpoint(path).tokenizer, "".join(TEXTS.values())
    text = "".join(c for c in text if marks or not unicodedata.category(c).startswith("M"))
    assert tokenizer.encode(text, special=True) == llama_tokens(path, text)


def assert_same_choices(measured, path, tokens, least_clear):
    """Both sides round activations to 8 bits, as they do when serving."""
    theirs = llama_logits(path, tokens)
    with loaded(path, activations="auto") as model:
        ours = model.logits(tokens)
    measured("KL", mean_kl(theirs, ours))
    assert_same_where_clear(measured, theirs, ours, least_clear)


def assert_same_where_clear(measured, theirs, ours, least_clear, lead=CLEAR_LEAD):
    same, clear = choices(theirs, ours, lead)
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


@pytest.mark.parametrize("name", reference_model.MODELS)
def test_the_small_reference_models(tmp_path, measured, name):
    llama_python()
    path = tmp_path / "reference.gguf"
    reference_model.write(path, reference_model.MODELS[name](True))
    assert_same_choices(measured, path, prose_tokens(path, 384), least_clear=50)
    assert_same_tokens(path)


@pytest.mark.parametrize("kind", reference_model.LOW_BITS, ids=lambda kind: kind.name)
def test_experts_below_4_bits(tmp_path, measured, kind):
    llama_python()
    path, recipe = tmp_path / "reference.gguf", reference_model.MODELS["qwen3.6-35b-a3b"](True)
    reference_model.write(path, reference_model.with_experts_in(recipe, kind))
    assert_same_choices(measured, path, prose_tokens(path, 384), least_clear=50)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models_in_float(tmp_path, measured, family):
    settings = {"linear_num_value_heads": 6} if "qwen35" in family else {}
    if family == "nemotron_h_moe":
        settings = {"moe_latent_size": 32}
    if family == "qwen4exp":  # llama.cpp takes n-grams only at the model's width
        settings = {"ple_embed_dim": 64, "linear_num_value_heads": 6}
    if family == "gpt_oss":  # llama.cpp truncates YaRN's ramp, whatever the file says
        settings = {"rope_scaling": tiny_config(family)["rope_scaling"] | {"truncate": True}}
    path = tiny_model(tmp_path, family, kind="F32", settings=settings | realistic_routing(family))
    tokens = prose_tokens(path, 256)
    theirs = llama_logits(path, tokens)
    with loaded(path) as model:
        ours = model.logits(tokens)
    assert measured("KL", mean_kl(theirs, ours)) < 0.002
    assert_same_where_clear(measured, theirs, ours, least_clear=150, lead=0.1)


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
    "pre",
    [
        *("gpt-2", "smollm", "refact", "starcoder", "llama-bpe", "llama3"),
        *("qwen2", "qwen35", "lfm2", "tekken"),  # or "pixtral", which older builds split wrongly
    ],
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
    assert_same_tokens(path, marks=pre != "tekken")  # older builds cut its words at each mark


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


def test_gemmas_tokenizer(tmp_path):
    """Its merges go by rank, across words, and never across the start or the end of a line."""
    lines = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    spaces = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    pieces, merges = trained(pre_tokenizers.Sequence([lines, spaces]), limit_alphabet=70)
    tokens = ["<pad>", "<eos>", "<|im_end|>", *(f"<0x{b:02X}>" for b in range(256)), *pieces]
    path = vocabulary_file(
        tmp_path / "vocabulary.gguf",
        model="gemma4",
        tokens=tokens,
        token_type=[3, 3, 3] + [6] * 256 + [1] * len(pieces),
        scores=[-1000.0] * len(tokens),
        merges=[" ".join(merge) for merge in merges],
        add_space_prefix=False,
    )
    assert_same_tokens(path)
    tokenizer, text = open_checkpoint(path).tokenizer, TEXTS["emoji"] + TEXTS["code"]
    assert tokenizer.decode(tokenizer.encode(text, special=False)) == text
