import pytest

from tests.protocol.scripted import Talk


@pytest.fixture(params=[True, False], ids=["broker", "no broker"])
def talk(request):
    return Talk(broker=request.param).start()


@pytest.fixture
def flux():
    return Talk(broker=True).start()
