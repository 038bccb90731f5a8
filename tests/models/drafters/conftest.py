import functools

import pytest

from tests.support.drafters import PAIRS


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return functools.cache(lambda name: PAIRS[name](tmp_path_factory.mktemp(name)))
