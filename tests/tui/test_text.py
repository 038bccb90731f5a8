import pytest
from hypothesis import given
from hypothesis import strategies as st

from mag.tui import text
from mag.tui.widgets.memory import apportion


@given(st.text(st.characters(max_codepoint=0x2FF)))
def test_no_control_code_survives(untrusted):
    assert all(c in "\t\n" or not (c < " " or "\x7f" <= c <= "\x9f") for c in text.plain(untrusted))


@pytest.mark.parametrize(
    ("count", "long", "short"),
    [(0, "0 B", "-"), (48 << 10, "48 KiB", "48K"), (1023 << 20, "1.0 GiB", "1.0G")],
)
def test_sizes(count, long, short):
    assert (text.size(count), text.short_size(count)) == (long, short)


@given(st.integers(0, 1 << 46))
def test_a_short_size_fits_its_column(count):
    assert len(text.short_size(count)) <= 5


def test_sparklines_start_at_zero_so_that_jitter_is_flat():
    assert text.sparkline([99, 100, 0, 1, 50], top=100, width=6) == " ▇▇ ▁▄"


@given(st.lists(st.integers(0, 1 << 40), min_size=6, max_size=6).filter(any), st.integers(40, 200))
def test_the_memory_bar_is_full_and_hides_nothing(sizes, width):
    cells = apportion(sizes, width)
    assert sum(cells) == width
    assert [count > 0 for count in cells] == [size > 0 for size in sizes]
