from contextlib import ExitStack

import pytest

from tests.support.scripted import ScriptedEngine
from tests.support.serving import Served


@pytest.fixture
def serve():
    """Starts a real server in front of a scripted model."""
    with ExitStack() as stack:

        def start(script="</think>Hi.", engine=None, **options):
            return Served.start(engine or ScriptedEngine(script), stack, **options)

        yield start
