import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mag.engine.speculative.suffix import GRAM, SuffixDrafter, SuffixIndex

BRANCHES = itertools.count()


class Session:
    """As much of a sequence as the drafter reads."""

    def __init__(self, drafter, prompt, salt=""):
        self.request = SimpleNamespace(cache_salt=salt)
        self.tokens, self.num_tokens = np.array([*prompt, *[-1] * 99], np.int32), len(prompt)
        self.branch, self._drafter = next(BRANCHES), drafter
        drafter.follow(self)

    def say(self, *tokens):
        self.tokens[self.num_tokens : self.num_tokens + len(tokens)] = tokens
        self.num_tokens += len(tokens)
        return [right for _, right in self._drafter.follow(self)]

    def draft(self, count=4):
        return self._drafter.draft([self], [count])[0]


def test_it_follows_a_copy_and_takes_it_up_again_after_an_edit():
    session = Session(SuffixDrafter(), range(100, 140))
    assert session.say(110, 111) == [] == session.draft()
    session.say(112)
    assert session.draft() == [113, 114, 115, 116]
    assert session.say(113, 114, 7) == [True, True, False]
    session.say(116, 117, 118)
    assert session.draft() == [119, 120, 121, 122]


def test_the_longer_match_wins_and_is_graded_higher():
    drafter = SuffixDrafter()
    session = Session(drafter, [5, 6, 7, 1, 2, 3, 40, 41, 9, 1, 2, 3, 50, 51])
    session.say(1, 2, 3)
    short = drafter.grades(session)[0]
    session.say(5, 6, 7, 1, 2, 3)
    assert session.draft(2) == [40, 41] and drafter.grades(session)[0] > short


def test_a_pattern_repeats_past_the_end_of_the_text():
    assert Session(SuffixDrafter(), [9, 1, 2, 1, 2, 1]).draft(5) == [2, 1, 2, 1, 2]


def test_it_drafts_from_a_sibling_that_has_ended_but_not_past_its_end():
    drafter = SuffixDrafter()
    sibling = Session(drafter, [1])
    sibling.say(20, 21, 22, 23, 24)
    drafter.forget(sibling)
    session = Session(drafter, [2, 20, 21, 22])
    assert session.draft() == [23, 24]
    assert session.say(23, 24, 25) == [True, True] and session.draft() == []


def test_it_never_drafts_from_the_text_of_another_cache_salt():
    drafter = SuffixDrafter()
    Session(drafter, [1, 20, 21, 22, 23, 24])
    assert Session(drafter, [2, 20, 21, 22], salt="uid 1001").draft() == []


@given(st.lists(st.sampled_from([0, 1, 248_319]), min_size=1, max_size=30), st.integers(1, 30))
def test_the_index_finds_the_longest_match(tokens, indexed):
    text = SuffixIndex(np.array(tokens, np.int32), min(indexed, len(tokens)))
    while text.length < len(tokens):
        text.advance()
    ends = range(len(tokens))
    lengths = [
        n for end in ends for n in range(GRAM, end + 1) if tokens[end - n : end] == tokens[-n:]
    ]
    length, end = text.find(text, text.key(), None)
    assert length == max(lengths, default=0)
    assert not length or tokens[end - length : end] == tokens[-length:]
