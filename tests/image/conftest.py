import os
import tempfile
from pathlib import Path

import pytest

from containers import IMAGE, ROOT, Container, Podman
from inference import start_llama
from servers import Servers


@pytest.fixture(scope="session")
def store():
    # The containers' user must be able to read the files that the tests mount.
    os.umask(0o022)
    # podman refuses a path as long as pytest's.
    with tempfile.TemporaryDirectory(prefix="podman", dir="/tmp") as folder:
        podman = Podman(Path(folder))
        stage = f"--build-context=build={os.environ['TOKENTAP_TEST_STAGE']}"
        podman("build", "--pull=never", "--layers=false", stage, "--tag", IMAGE, ROOT)
        yield podman


@pytest.fixture
def podman(store):
    yield store
    store.clear()


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as servers:
        yield servers


@pytest.fixture
def start(podman, servers):
    """Starts a tap with these arguments, in a container with these flags."""

    def start(*arguments, flags=(), **options):
        done = podman.run("--detach", *flags, arguments=[*arguments, "--request-log=-"], **options)
        assert done.returncode == 0, done.stderr
        return Container(podman, servers, done.stdout.strip())

    return start


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Its process. It has the port on which the sidecar looks for the server."""
    with Servers(tmp_path_factory.mktemp("llama")) as servers:
        start_llama(servers, port=8000)
        [process] = servers.processes.values()
        yield process
