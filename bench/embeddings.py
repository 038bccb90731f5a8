"""Embeddings and reranking against sentence-transformers: agreement and speed on the CPU.

    python bench/embeddings.py [MODEL ...] [--rounds N] [--quantize none]

Both run in this process with their default settings, on the same texts and the same cores. They
take turns, so that other work on the machine slows both. The texts are passages of mag's manual and
source, from a line to a page long. Tokenising is timed too.
"""

import argparse
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from sentence_transformers import CrossEncoder, SentenceTransformer

from mag import LLM
from mag.hardware import usable_threads
from mag.hardware.cpu import describe_cpu

ROOT = Path(__file__).parents[1]
MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
QUERY = "When does the prefix cache evict a session?"
SPECIAL = re.compile(r"\[(CLS|SEP|MASK|PAD|UNK)]|<(/?s|mask|pad|unk)>")
FOREIGN = (
    "Der Zwischenspeicher verdrängt zuerst, was am längsten ungenutzt blieb.",
    "前缀缓存会先淘汰最久未使用的内容。",
    "Кэш сначала вытесняет то, что дольше всего не использовалось.",
    "¿Cuándo se vacía la caché? 🙂",
)


def passages(count: int) -> list[str]:
    files = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("mag/engine/**/*.py")])
    blocks = [b.strip()[:2000] for file in files for b in file.read_text().split("\n\n")]
    # A special token's name is plain text to mag, and that token to its peer.
    blocks = [b for b in blocks if len(b) > 40 and not SPECIAL.search(b)]
    return [*FOREIGN, *random.Random(0).sample(blocks, count - len(FOREIGN))]


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the cores that other programs used meanwhile."""

    def clocks() -> tuple[float, float, float]:
        cpu = psutil.cpu_times()
        return time.perf_counter(), sum(cpu) - cpu.idle, time.process_time()

    before = clocks()
    work()
    seconds, everyone, own = np.subtract(clocks(), before)
    return seconds, max(0.0, everyone - own) / seconds


def compare(name: str, texts: list[str], rounds: int, settings: dict[str, str]) -> None:
    with LLM(name, device="cpu", **settings) as llm:
        if name.startswith("cross-encoder/"):
            judge = CrossEncoder(name, device="cpu")

            def theirs() -> np.ndarray:
                return judge.predict([(QUERY, text) for text in texts], activation_fn=lambda x: x)

            def ours() -> np.ndarray:
                ranked = sorted(llm.rerank(QUERY, texts, truncate=True), key=lambda r: r.index)
                return np.array([np.log(r.score / (1 - r.score)) for r in ranked])

            got, want = ours(), theirs()
            cosine = got @ want / np.linalg.norm(got) / np.linalg.norm(want)
            agreement = (
                f"cosine of the logits {cosine:.6f}, largest gap {abs(got - want).max():.3f}"
            )
        else:
            peer = SentenceTransformer(name, device="cpu")

            def theirs() -> np.ndarray:
                return peer.encode(texts)

            def ours() -> np.ndarray:
                return llm.embed(texts, truncate=True)

            got, want = ours(), theirs()
            cosines = (got * want).sum(1) / np.prod(np.linalg.norm([got, want], axis=2), axis=0)
            agreement = f"cosine least {cosines.min():.6f}, mean {cosines.mean():.6f}"
        runs = [(timed(ours), timed(theirs)) for _ in range(rounds)]
    ratios = sorted(other[0] / own[0] for own, other in runs)
    speeds = [len(texts) / statistics.median(run[side][0] for run in runs) for side in (0, 1)]
    load = [statistics.mean(run[side][1] for run in runs) for side in (0, 1)]
    print(f"{name}\n  {agreement}")
    print(
        f"  texts a second: mag {speeds[0]:.1f}, sentence-transformers {speeds[1]:.1f}; "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
    print(f"  cores that others used: {load[0]:.2f} beside mag, {load[1]:.2f} beside its peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--quantize")
    given = parser.parse_args()
    settings = {"quantize": given.quantize} if given.quantize else {}
    print(f"{describe_cpu().name}, {usable_threads()} threads, {given.texts} texts")
    for name in given.models:
        compare(name, passages(given.texts), given.rounds, settings)


if __name__ == "__main__":
    main()
