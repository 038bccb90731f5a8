"""Whether a model embeds or reranks, and how, by its own files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.formats.config import Config
from mag.formats.files import quoted
from mag.formats.sentence_modules import MODULES, Module, module_files

Task = Literal["generate", "embed", "rerank"]
Mode = Literal["cls", "mean", "last"]

ENCODERS = ("bert", "roberta", "xlm-roberta")
LONGEST_INPUT = 32768  # tokens; one step holds all of an input

# Qwen3-Reranker's prompt, as it was trained. The instruction, query and document go between.
JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
JUDGE_BODY = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
JUDGE_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_GGUF_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "last"}
_GGUF_RANK = 4
_MODES: dict[str, Mode] = {
    **{"cls": "cls", "mean": "mean", "lasttoken": "last"},
    **{"cls_token": "cls", "mean_tokens": "mean"},  # as older files spell them
}


@dataclass(frozen=True)
class Pooling:
    """How an input becomes a vector, or a pair a score."""

    task: Literal["embed", "rerank"]
    mode: Mode
    longest: int  # tokens of an input, the special ones included
    normalised: bool = False
    dense: tuple[Module, ...] = ()
    judges: bool = False  # it scores "yes" against "no", after Qwen3-Reranker's prompt
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one goes before an input
    default_prompt: str = ""
    pools_prompt: bool = True


def task_of(checkpoint: Checkpoint) -> Task | None:
    """`None` for an encoder that does neither, such as a masked language model or a tagger."""
    c, encoder = checkpoint.config, checkpoint.architecture in ENCODERS
    if checkpoint.format == "gguf":
        if c.get("pooling_type") == _GGUF_RANK or "cls.output.weight" in checkpoint.tensors:
            return "rerank"
        pools = bool(c.get("pooling_type"))
    else:
        kinds = [module.kind for module in checkpoint.modules]
        if (encoder and _scores(c)) or "LogitScore" in kinds or _named(checkpoint.path, "reranker"):
            return "rerank"
        pools = bool(kinds if encoder else kinds[1:]) or _named(checkpoint.path, "embedding")
    return "embed" if pools else None if encoder else "generate"


def lacks_modules(folder: Path, config: Config) -> bool:
    """Whether safetensors cannot run for want of a modules.json."""
    encoder = config.get("model_type") in ENCODERS and not _scores(config)
    return (encoder or _named(folder, "embedding")) and not (folder / MODULES).exists()


def recipe_of(checkpoint: Checkpoint) -> Pooling | None:
    """`None` for a model that generates. Whatever is not understood is refused by its name."""
    task, path, architecture = task_of(checkpoint), checkpoint.label, checkpoint.architecture
    if task == "generate":
        return None
    if task is None or (task == "embed" and checkpoint.format == "hf" and not checkpoint.modules):
        source = "pooling_type" if checkpoint.format == "gguf" else MODULES
        raise MagError(
            f"{path} has no {source} to say how it pools, and no single score: "
            "name an embedding model of sentence-transformers, or a reranker"
        )
    if architecture not in (*ENCODERS, "qwen3"):
        raise MagError(
            f"{path} is made to {task} with the architecture {quoted(architecture)}, which is not "
            f"supported: mag embeds and reranks with {', '.join(ENCODERS)} and qwen3"
        )
    trained = checkpoint.config.integer("context_length", "max_position_embeddings")
    longest = min(trained - position_offset(checkpoint), LONGEST_INPUT)
    judges = task == "rerank" and architecture == "qwen3"
    recipe = Pooling(task, "last" if judges else "cls", longest, judges=judges)
    return (_of_gguf if checkpoint.format == "gguf" else _of_modules)(checkpoint, recipe)


def position_offset(checkpoint: Checkpoint) -> int:
    """RoBERTa's positions begin after its padding token's id. GGUF leaves the rows before out."""
    if not checkpoint.architecture.endswith("roberta"):
        return 0
    return checkpoint.config.integer("pad_token_id", default=1, least=0) + 1


def _scores(c: Config) -> bool:
    labels, classes = c.get("id2label"), str(c.get("architectures"))
    return "ForSequenceClassification" in classes and isinstance(labels, dict) and len(labels) == 1


def _named(folder: Path, kind: str) -> bool:
    """Qwen3's own have the settings of a chat model, so the folder or repository must say."""
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    return f"qwen3-{kind}" in name.lower()


def _of_gguf(checkpoint: Checkpoint, recipe: Pooling) -> Pooling:
    """Only Ollama's files say whether to normalise. llama.cpp always does."""
    c = checkpoint.config
    if recipe.task == "embed":
        c.expect("pooling_type", *_GGUF_MODES)
        mode = _GGUF_MODES[c.integer("pooling_type")]
        return replace(recipe, mode=mode, normalised=c.get("normalize_embeddings") is not False)
    c.expect("classifier.pooling_type", 2)
    c.expect("classifier.activation", "tanh")
    body = JUDGE_BODY.replace("{instruction}", JUDGE_INSTRUCTION)
    c.expect("tokenizer.chat_template.rerank", JUDGE_OPENING + body + JUDGE_CLOSING)
    return recipe


def _of_modules(checkpoint: Checkpoint, recipe: Pooling) -> Pooling:
    assert checkpoint.module_settings
    modules, settings = checkpoint.modules, checkpoint.module_settings()
    _check_order(checkpoint, recipe)
    settings.expect("truncate_dim")
    prompts = settings.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(p, str) for p in prompts.values()):
        raise MagError(f"{checkpoint.label} has prompts that are not texts by name")
    settings.expect("default_prompt_name", *prompts)
    stated = settings.get("max_seq_length", "model_max_length")  # "no limit" is 1e30
    recipe = replace(
        recipe,
        longest=min(recipe.longest, stated) if type(stated) is int else recipe.longest,
        lower_case=settings.get("do_lower_case") is True,
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name"), ""),
    )
    if recipe.longest < 2:
        raise MagError(f"{checkpoint.label} allows inputs of only {recipe.longest} tokens")
    if recipe.task == "rerank":
        if recipe.judges and not _named(checkpoint.path, "reranker"):
            raise MagError(
                f"{checkpoint.label} is a reranker whose prompt is not known: if it takes that of "
                "Qwen3-Reranker, put that name in its folder's"
            )
        return recipe
    return replace(
        recipe,
        mode=_mode(modules[1].config),
        normalised=modules[-1].kind == "Normalize",
        dense=tuple(module for module in modules if module.kind == "Dense"),
        pools_prompt=modules[1].config.get("include_prompt") is not False,
    )


def _check_order(checkpoint: Checkpoint, recipe: Pooling) -> None:
    follows = {"": ["Transformer"], "Transformer": ["LogitScore"] * recipe.judges}
    if recipe.task == "embed":
        follows["Transformer"] = ["Pooling"]
        follows["Pooling"] = follows["Dense"] = ["Dense", "Normalize"]
    before = ""
    for module in checkpoint.modules:
        elsewhere = module.kind == "Transformer" and module.folder != checkpoint.path
        if module.kind not in follows.get(before, ()) or elsewhere:
            raise MagError(
                f"{checkpoint.label} has the module {quoted(module.kind)} where it is not "
                "supported: mag runs Transformer, Pooling, Dense and Normalize, in that order"
            )
        if missing := [path for path in module_files(module) if not path.exists()]:
            raise MagError(f"{missing[0]} is missing: the model's {MODULES} calls for it")
        if recipe.task == "embed":
            module.config.expect("module_input_name", "sentence_embedding")
            module.config.expect("module_output_name", "sentence_embedding")
        before = module.kind
    if before == "Transformer" and recipe.task == "embed":
        raise MagError(f"{checkpoint.label} has no Pooling module in its {MODULES}")


def _mode(c: Config) -> Mode:
    prefix = "pooling_mode_"
    flagged = [k.removeprefix(prefix) for k, on in c.values.items() if k.startswith(prefix) and on]
    stated = c.get("pooling_mode") or flagged or "mean"
    names = stated if isinstance(stated, list) else [stated]
    if len(names) != 1 or str(names[0]) not in _MODES:
        raise MagError(
            f"{c.path} pools by {quoted(names)}, which is not supported: "
            "mag pools by the mean, the CLS token or the last token"
        )
    return _MODES[names[0]]
