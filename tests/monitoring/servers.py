"""Real programs on loopback, for the length of a test."""

import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

PATIENCE = 120


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Servers(ExitStack):
    """Each program's output is kept in the folder as NAME.log."""

    def __init__(self, folder: Path):
        super().__init__()
        self.folder = folder
        self.processes = {}

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)
        self.processes[name] = process

    def wait_for(self, what, condition):
        """The condition's first true value. A server that is not listening yet counts as false."""
        deadline, last = time.monotonic() + PATIENCE, None
        while time.monotonic() < deadline:
            for name, process in self.processes.items():
                assert process.poll() is None, f"{name} ended: {self.log(name)[-2000:]}"
            try:
                if last := condition():
                    return last
            except OSError as error:
                last = error
            time.sleep(0.1)
        raise AssertionError(f"gave up waiting for {what}; last: {last!r}; logs in {self.folder}")

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()
