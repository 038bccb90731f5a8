"""The order in which cached prefixes leave the device, and the work that choosing them takes."""

import math

import pytest

from mag.engine.cache.radix_tree import RadixTree
from tests.support.engines import ask, assert_pages_add_up, inside, runner_of, settle, words


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_run_of_evictions_looks_through_the_tree_once(serve, monkeypatch, family):
    engine = serve(family, "cpu")
    for seed in range(40):
        ask(engine, words(80, seed), 2)
    settle(engine)
    cache, looks, on_device = runner_of(engine).cache, [], RadixTree.on_device

    def evict_all():
        cached = len(cache.tree.on_device())
        with monkeypatch.context() as patch:
            patch.setattr(RadixTree, "on_device", lambda tree: looks.append(1) or on_device(tree))
            cache.evictor.evict_unused_since(math.inf)
        return cached, len(cache.tree.on_device())

    cached, left = inside(engine, evict_all)
    assert cached >= 40 and not left and len(looks) <= 1
    assert_pages_add_up(engine)


def test_a_prefix_that_is_used_after_the_order_was_found_goes_last(serve):
    engine = serve("llama", "cpu")
    for seed in range(3):
        ask(engine, words(80, seed), 2)
    settle(engine)
    cache = runner_of(engine).cache

    def survivor():
        tree, evictor = cache.tree, cache.evictor
        oldest = evictor.oldest()
        (first,) = (n for n in tree.on_device() if not n.children and n.kv.used == oldest)
        for change in (1, -1):
            tree.pin(first, change, max(node.kv.used for node in tree.nodes) + 1)
        evictor.evict_unused_since(first.kv.used - 0.5)
        return {*tree.on_device()} == {*first.upward()}

    assert inside(engine, survivor)
