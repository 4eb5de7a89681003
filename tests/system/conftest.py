import pytest

from inference import CHAT, EMBEDDING, models, start_llama, start_ollama
from servers import Servers


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as servers:
        yield servers


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """For programs that are slow to start."""
    with Servers(tmp_path_factory.mktemp("shared")) as servers:
        yield servers


@pytest.fixture(scope="session")
def llama(shared):
    return start_llama(shared, CHAT)


@pytest.fixture(scope="session")
def llama_embedding(shared):
    return start_llama(shared, EMBEDDING)


@pytest.fixture(scope="session")
def ollama(shared):
    return start_ollama(shared, models() / "ollama")
