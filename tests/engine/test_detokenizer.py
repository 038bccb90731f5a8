from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from mag.engine.detokenizer import Detokenizer

LETTERS = "abé😀"


@settings(max_examples=300)
@given(
    st.text(LETTERS, max_size=12),
    st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 48)),
)
def test_however_the_bytes_are_cut_the_text_ends_before_the_first_whole_stop(text, stops, cuts):
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    stop = max((s for s in stops if ends and text[: ends[0]].endswith(s)), key=len, default=None)
    stream, data, edges, out = Detokenizer(stops), text.encode(), [0, *sorted(cuts), 99], ""
    for start, end in pairwise(edges):
        if stream.stopped_by is None:
            out += stream.push(data[start:end])
    assert out + stream.flush() == (text[: ends[0] - len(stop)] if stop else text)
    assert stream.stopped_by == stop


def test_only_what_may_become_a_stop_string_is_held_back():
    stream = Detokenizer(["</end>", ""])
    assert [stream.push(piece) for piece in (b"a<", b"/e", b"x <<")] == ["a", "", "</ex <"]


def test_bytes_that_are_no_character_become_the_replacement():
    stream = Detokenizer()
    assert stream.push(b"a\xffb\xf0\x9f") + stream.flush() == "a\ufffdb\ufffd"
