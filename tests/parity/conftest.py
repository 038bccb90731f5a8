import pytest


@pytest.fixture
def measured(request, record_property):
    """Passes a figure through, and keeps it for `pytest -s` and for JUnit reports."""

    def note(name, value):
        record_property(name, value)
        print(f"\n{request.node.name}: {name} {value:.3g}")
        return value

    return note
