from hypothesis import given
from hypothesis import strategies as st

from mag.engine.status.preview import LENGTH, Markers, OutputPreview

MARKERS = Markers("think", (("</think>", "say"), ("<call>", "tool"), ("</call>", "say")))
LETTERS = {"think": "t", "say": "s", "tool": "c"}


@given(st.lists(st.integers(0, LENGTH), min_size=4, max_size=4), st.integers(3, 700))
def test_every_part_keeps_its_kind_wherever_the_tail_is_cut(lengths, piece):
    reply = "{}</think>{}<call>{}</call>{}".format(
        *(letter * n for letter, n in zip("tscs", lengths, strict=True))
    )
    tail = OutputPreview(MARKERS)
    for start in range(0, len(reply), piece):
        tail.add(reply[start : start + piece])
        text, parts = tail.read()
    assert reply.endswith(text) and min(len(reply), LENGTH - 8) <= len(text) <= LENGTH
    assert all(set(text[part.start : part.end]) == {LETTERS[part.kind]} for part in parts)
