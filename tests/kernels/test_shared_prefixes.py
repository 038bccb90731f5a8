"""Which rows of a step read a prefix together."""

from itertools import product

import pytest

from mag.kernels.planning.shared_prefixes import prefix_groups


@pytest.mark.parametrize(
    ("shared", "groups"),
    [
        ((0, 0, 0), []),
        ((0, 128, 192), [(0, 3, 128)]),
        ((0, 64, 64, 640), [(0, 2, 64), (2, 2, 640)]),
        ((0, 640, 0, 0, 64), [(0, 2, 640), (3, 2, 64)]),
    ],
)
def test_forks_leave_the_larger_group_where_that_saves_more(shared, groups):
    assert list(prefix_groups(shared, 1)) == groups


def test_no_group_reads_more_than_its_rows_have_in_common_and_none_overlap():
    for rest in product((0, 64, 320), repeat=5):
        shared, end = (0, *rest), 0
        for first, members, tokens in prefix_groups(shared, 1):
            assert first >= end and members > 1
            end = first + members
            assert tokens == min(shared[first + 1 : end]) > 0


def test_a_small_saving_is_not_taken():
    assert prefix_groups((0, 640, 640), 1281) == () != prefix_groups((0, 640, 640), 1280)
