"""How well a layer's experts can be guessed from the layer before. It needs real weights.

python bench/lookahead.py MODEL [--tokens 300] [--slots 8 16 24]

The references route some prose. Each layer then has a simulated cache of so many experts, and
fetches up to two of the guessed ones that it lacks.
"""

import argparse
import json
from itertools import pairwise

from mag import library
from mag.bench import text
from mag.engine import Engine, EngineOptions
from mag.kernels.backends.triton.moe.lookahead import router_of
from mag.kernels.ir import ops
from mag.kernels.ir.reference import ReferenceSession

FETCHED = 2

Turns = list[tuple[list[int], list[int]]]  # of a layer: each token's guessed and chosen experts


def simulate(layers: list[Turns], slots: int) -> dict[str, float]:
    fetched = right = missed = 0
    for turns in layers:
        cached: list[int] = []
        for guessed, chosen in turns:
            early = [expert for expert in guessed if expert not in cached][:FETCHED]
            fetched += len(early)
            right += sum(expert in chosen for expert in early)
            missed += sum(expert not in cached for expert in chosen)
            cached = [*(expert for expert in cached if expert not in chosen), *chosen][-slots:]
    return {"right": round(right / max(fetched, 1), 3), "of_misses": round(right / missed, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--slots", type=int, nargs="+", default=[8, 16, 24])
    args = parser.parse_args()
    model = Engine(EngineOptions("cpu")).add_model(library.resolve(args.model))
    tokens = model.tokenizer.encode(text.prose(10 * args.tokens, 0), special=False)[: args.tokens]
    session, steps, layers = ReferenceSession(), model.graph.ops, []
    values = session.step(steps, {}, tokens)
    for before, layer in pairwise(op for op in steps if isinstance(op, ops.Experts)):
        if (router := router_of(layer, steps)) and router.route:
            guessed = router.reference(session, {layer.x: values[before.x]})[router.route.out_ids]
            layers.append(list(zip(guessed.tolist(), values[layer.ids].tolist(), strict=True)))
    if not layers:
        raise SystemExit("this model's experts are not guessed")
    for slots in args.slots:
        print(json.dumps({"slots": slots, **simulate(layers, slots)}))


if __name__ == "__main__":
    main()
