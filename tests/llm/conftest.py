import pytest

from tests.llm.stand_in import StandIn


@pytest.fixture
def server():
    with StandIn() as stand_in:
        yield stand_in
