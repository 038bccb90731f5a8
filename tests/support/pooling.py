"""Tiny seeded embedding models and rerankers, as sentence-transformers and llama.cpp write them."""

import json
import string

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.convert import convert, write_gguf
from tests.support.models import PLAIN_TOKENS, VOCABULARY, edit_json, tiny_model

WIDTH, INNER, LAYERS = 64, 96, 2
TEXTS = [
    "The Cache evicts a page.",
    "x",
    "Café au lait, 12 times over; then the cat sat by the cache for a very long while.",
    "def f(a):\n    return a + 1",
    "the 猫",
]
_WORDS = "the", "cache", "page", "cat"
_LETTERS = string.ascii_lowercase + string.digits + ".,;:()+[]<>/"
_LAYER = {  # GGUF's name, and the shape
    "attention.self.query": ("attn_q", WIDTH, WIDTH),
    "attention.self.key": ("attn_k", WIDTH, WIDTH),
    "attention.self.value": ("attn_v", WIDTH, WIDTH),
    "attention.output.dense": ("attn_output", WIDTH, WIDTH),
    "attention.output.LayerNorm": ("attn_output_norm", WIDTH),
    "intermediate.dense": ("ffn_up", INNER, WIDTH),
    "output.dense": ("ffn_down", WIDTH, INNER),
    "output.LayerNorm": ("layer_output_norm", WIDTH),
}
_GGUF_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
    "classifier": "cls.output",
    **{
        f"encoder.layer.{i}.{name}": f"blk.{i}.{own}"
        for i in range(LAYERS)
        for name, (own, *_) in _LAYER.items()
    },
}


def tiny_encoder(folder, kind="bert", *, scores=False, longest=128, **modules):
    """`kind` is "bert" or "xlm-roberta". `modules` are those of `add_modules`."""
    folder.mkdir(parents=True)
    bert, rng = kind == "bert", np.random.default_rng(0)
    tokenizer = _word_pieces(folder) if bert else _unigram(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    name = "Bert" if bert else "XLMRoberta"
    config = {
        "model_type": kind,
        "architectures": [name + ("ForSequenceClassification" if scores else "Model")],
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": longest + 2 * (not bert),
        "type_vocab_size": 1 + bert,
        "pad_token_id": int(not bert),
        "vocab_size": tokenizer.get_vocab_size(),
    } | ({"id2label": {"0": "LABEL_0"}} if scores else {})
    (folder / "config.json").write_text(json.dumps(config))
    tables = {"word": "vocab_size", "position": "max_position_embeddings"}
    tables["token_type"] = "type_vocab_size"
    shapes = {f"embeddings.{n}_embeddings": (config[key], WIDTH) for n, key in tables.items()}
    shapes["embeddings.LayerNorm"] = (WIDTH,)
    shapes |= {f"encoder.layer.{i}.{n}": s[1:] for i in range(LAYERS) for n, s in _LAYER.items()}
    if bert or not scores:
        shapes["pooler.dense"] = WIDTH, WIDTH
    if scores:
        shapes = {f"{'bert' if bert else 'roberta'}.{n}": shape for n, shape in shapes.items()}
        head = {"classifier.dense": (WIDTH, WIDTH), "classifier.out_proj": (1, WIDTH)}
        shapes |= {"classifier": (1, WIDTH)} if bert else head
    save_file(_random(rng, shapes), folder / "model.safetensors", {"format": "pt"})
    return folder if scores else add_modules(folder, WIDTH, **modules)


def add_modules(folder, width, pooling="mean_tokens", dense=(), normalise=True, longest_input=None):
    """`dense` has the rows and the activation of each such module."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalise]
    entries = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": kind}
        for i, kind in enumerate(kinds)
    ]
    for entry in entries:
        entry["type"] = f"sentence_transformers.models.{entry['type']}"
        (folder / entry["path"]).mkdir(exist_ok=True)
    (folder / "modules.json").write_text(json.dumps(entries))
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    edit_json(folder / "1_Pooling" / "config.json", word_embedding_dimension=width, **flags)
    for i, (rows, activation) in enumerate(dense, 2):
        own = {"in_features": width, "out_features": rows, "bias": True}
        edit_json(folder / f"{i}_Dense" / "config.json", activation_function=activation, **own)
        tensors = _random(np.random.default_rng(i), {"linear": (rows, width)})
        save_file(tensors, folder / f"{i}_Dense" / "model.safetensors")
        width = rows
    if longest_input:
        edit_json(folder / "sentence_bert_config.json", max_seq_length=longest_input)
    return folder


def tiny_qwen3(folder, task, *, tied=True, context=1024):
    """The embedding model is saved without its head, and ends each input with a token."""
    settings = {"vocab_size": VOCABULARY + 2, "tie_word_embeddings": tied}
    path = tiny_model(folder, "qwen3", "hf", context, settings=settings)
    path = path.rename(folder / ("Qwen3-Reranker-tiny" if task == "rerank" else "embedder"))
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}
    edit_json(path / "tokenizer_config.json", **own)
    if task == "embed":
        end = [("<|endoftext|>", PLAIN_TOKENS)]
        tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, end)
        edit_json(path / "tokenizer_config.json", eos_token="<|endoftext|>", chat_template="")
        tensors = load_file(path / "model.safetensors")
        width = tensors["model.norm.weight"].size
        (path / "with-root.safetensors").write_bytes((path / "model.safetensors").read_bytes())
        bare = {name.removeprefix("model."): w for name, w in tensors.items()}
        save_file(bare, path / "model.safetensors", {"format": "pt"})
        add_modules(path, width, "lasttoken")
        edit_json(path / "config_sentence_transformers.json", prompts={"query": "Query: "})
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def qwen3_gguf(folder, path):
    """In float32. It uses the folder up."""
    embeds = (folder / "modules.json").exists()

    def edit(metadata, tensors):
        metadata["qwen3.pooling_type"] = 3 if embeds else 4
        metadata["tokenizer.ggml.add_eos_token"] = embeds
        if not embeds:
            head = tensors.pop("output.weight", tensors["token_embd.weight"])
            tensors["cls.output.weight"] = head[[VOCABULARY, VOCABULARY + 1]]

    if embeds:
        (folder / "with-root.safetensors").replace(folder / "model.safetensors")
    return convert(folder, path, pre="gpt-2", kind="F32", edit=edit)


def encoder_gguf(folder, path, pooling_type=1):
    """In float32. As llama.cpp's converter does, it leaves BERT's pooler out."""
    c = json.loads((folder / "config.json").read_text())
    source, bert = json.loads((folder / "tokenizer.json").read_text()), c["model_type"] == "bert"
    control = {token["content"] for token in source["added_tokens"]}
    if bert:
        tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
        marked = [t if t in control else t[2:] if t[:2] == "##" else f"▁{t}" for t in tokens]
        own = {"model": "bert", "tokens": marked, "unknown_token_id": 1, "bos_token_id": 2}
        own["seperator_token_id"] = 3
    else:
        tokens, scores = map(list, zip(*source["model"]["vocab"], strict=True))
        own = {"model": "t5", "tokens": tokens, "scores": scores, "unknown_token_id": 3}
        own |= {"bos_token_id": 0, "eos_token_id": 2}
    own |= {"token_type": [3 if t in control else 1 for t in tokens]}
    own |= {"token_type_count": c["type_vocab_size"]}
    settings = {
        "block_count": LAYERS,
        "context_length": c["max_position_embeddings"] - 2 * (not bert),
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "attention.head_count": c["num_attention_heads"],
        "attention.layer_norm_epsilon": c["layer_norm_eps"],
        "attention.causal": False,
    } | ({} if "id2label" in c else {"pooling_type": pooling_type})
    metadata = {f"bert.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    tensors = []
    for name, w in load_file(folder / "model.safetensors").items():
        module, _, end = name.removeprefix("bert.").removeprefix("roberta.").rpartition(".")
        if module != "pooler.dense":
            kept = w[2:] if "position" in name and not bert else w
            tensors.append((f"{_GGUF_NAMES[module]}.{end}", kept, "F32"))
    return write_gguf(path, metadata | {"general.architecture": "bert"}, tensors)


def _random(rng, shapes):
    tensors = {}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        table = name.endswith("_embeddings")
        matrix = values if table else 1.5 * values * shape[-1] ** -0.5
        tensors[f"{name}.weight"] = 1 + 0.2 * values if len(shape) == 1 else matrix
        if not table:
            tensors[f"{name}.bias"] = 0.2 * rng.standard_normal(shape[0], np.float32)
    return tensors


def _word_pieces(folder):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *_WORDS, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    return tokenizer


def _unigram(folder):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*((f"▁{word}", -2.0) for word in _WORDS), *((c, -5.0) for c in f"▁{_LETTERS}")]
    tokenizer = Tokenizer(models.Unigram([*((t, 0.0) for t in special), *pieces], 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.add_special_tokens(special)
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    edit_json(folder / "tokenizer_config.json", **own)
    return tokenizer
