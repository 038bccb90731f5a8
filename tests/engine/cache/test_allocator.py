from mag.engine.cache.allocator import Allocator, runs
from mag.kernels.memory.pool import HostArena, Pool


def allocator(capacity):
    return Allocator(Pool(HostArena(capacity * HostArena.granule), HostArena.granule, capacity))


def take(pages, count, after=None):
    items = pages.choose_run(count, after)
    pages.take(items)
    return items


def test_runs_start_apart_so_that_each_can_grow():
    pages = allocator(100)
    first, second = take(pages, 4), take(pages, 4)
    assert take(pages, 30, first[-1]) == list(range(4, 34))
    assert take(pages, 30, second[-1]) == list(range(54, 84))


def test_a_crowded_pool_is_used_to_its_last_item():
    pages = allocator(10)
    take(pages, 10)
    pages.release([1, 4, 5, 9])
    assert pages.choose_run(5) is None
    assert sorted(take(pages, 4, after=3)) == [1, 4, 5, 9]


def test_memory_goes_back_at_the_trim_after_the_last_user():
    pages = allocator(10)
    items = take(pages, 3)
    pages.share(items[:1])
    pages.release(items)
    assert pages.choose_one(range(2, 10)) == 2 and pages.pool.backed_bytes == 3 * HostArena.granule
    assert pages.trim() and pages.pool.backed_bytes == pages.used_bytes == HostArena.granule


def test_runs_break_wherever_either_side_does():
    assert list(runs([1, 2, 3, 7, 8], [4, 5, 9, 10, 11])) == [(0, 2), (2, 1), (3, 2)]
