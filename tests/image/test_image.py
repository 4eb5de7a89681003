"""The image does the tap's whole job under the restrictions of the manifests."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from containers import ADMIN, CHART, IMAGE, ROOT, chat, memory_limit, restricted, status

LLAMA = "--upstream=http://localhost:8000"


def test_it_meters_a_real_server_under_every_restriction(start, llama):
    tap = start(LLAMA, "--slo-preset=offline")
    assert tap.restrictions() == restricted(memory_limit(CHART))

    usage = chat()[-1]["usage"]
    [record] = tap.records(1)
    assert record["outcome"] == "completed"
    assert record["input_tokens"] == usage["prompt_tokens"]
    assert record["output_tokens"] == usage["completion_tokens"]
    assert 0 < record["ttft_seconds"] < record["duration_seconds"]
    tap.wait_for("the metric", lambda: tap.metric("requests_total", outcome="completed") == 1)
    tap.wait_for("discovery", lambda: tap.metric("upstream_info", engine="llama.cpp") == 1)


def test_its_ports_can_be_reached_from_outside_and_its_program_by_name(start, podman):
    tap = start(LLAMA)
    # A port that is bound to 127.0.0.1 does not answer here.
    assert status("http://127.0.0.2:8401/healthz") == 200
    socket.create_connection(("127.0.0.2", 8400)).close()
    assert podman("exec", tap.name, "tokentap", "--version").startswith("tokentap ")


def test_it_holds_one_program_and_the_notices_of_all_that_it_holds(podman):
    root = Path(podman("image", "mount", IMAGE).strip())
    assert [file.name for file in root.glob("**/*bin/*")] == ["tokentap"]
    notices = root / "usr/share/doc"
    assert (notices / "tokentap/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    for file, words in {
        "tokentap/LICENSE-THIRD-PARTY": "rustls",
        "libc6/copyright": "GNU C Library",
        "libgcc-s1/copyright": "GCC RUNTIME LIBRARY EXCEPTION",
        "ca-certificates/copyright": "Mozilla",
        "../common-licenses/LGPL-2.1": "GNU LESSER GENERAL PUBLIC LICENSE",
    }.items():
        assert words in (notices / file).read_text()


class ConfigMap:
    """A folder whose file changes as the kubelet changes it: by a rename of the link `..data`."""

    def __init__(self, folder, text):
        self.folder, self.version = folder, 0
        self.swap(text)
        (folder / "tokentap.toml").symlink_to("..data/tokentap.toml")

    def swap(self, text):
        old, new = (self.folder / f"..{self.version + step}" for step in (0, 1))
        new.mkdir(parents=True)
        (new / "tokentap.toml").write_text(text)
        (self.folder / "..data_tmp").symlink_to(new.name)
        (self.folder / "..data_tmp").rename(self.folder / "..data")
        if self.version:
            (old / "tokentap.toml").unlink()
            old.rmdir()
        self.version += 1


@pytest.fixture
def configured(start, tmp_path):
    def configured(text):
        file = ConfigMap(tmp_path / "map", text)
        mount = f"--volume={file.folder}:/etc/tokentap:ro"
        return start("--config=/etc/tokentap/tokentap.toml", flags=[mount]), file

    return configured


def upstream(name):
    return f'[[upstream]]\nname = "{name}"\nurl = "http://127.0.0.1:8000"\n'


def test_it_reloads_a_swapped_file_and_outlives_a_bad_one(configured, llama):
    tap, file = configured(upstream("old"))
    chat()
    file.swap("[[upstream")
    tap.wait_for("the refusal", lambda: tap.metric("config_last_reload_successful") == 0)
    chat()
    file.swap(upstream("new"))
    tap.wait_for("the reload", lambda: tap.metric("config_last_reload_successful") == 1)
    chat()
    assert sorted(record["upstream"] for record in tap.records(3)) == ["new", "old", "old"]


def test_it_drains_on_sigterm(configured, podman, llama):
    def refuses():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", 8400)) != 0

    tap, _ = configured(upstream("llama") + '[shutdown]\ndrain = "10m"\n')
    # A stopped server keeps the request open for as long as the test needs it.
    llama.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(chat)
            tap.wait_for("the request", lambda: tap.metric("requests_in_flight") == 1)
            podman("kill", "--signal=TERM", tap.name)
            tap.wait_for("the port to close", refuses)
            assert status(f"{ADMIN}/readyz") == 503
        finally:
            llama.send_signal(signal.SIGCONT)
    assert answer.result()[-1]["usage"]["completion_tokens"] > 0
    assert tap.wait() == 0
    assert [record["outcome"] for record in tap.lines()] == ["completed"]


def test_the_demo_of_the_compose_file_runs(podman):
    services = yaml.safe_load((ROOT / "config/compose/compose.yaml").read_text())["services"]
    done = podman.run(arguments=[*services["tokentap"]["command"], "--seconds=1"])
    assert done.returncode == 0, done.stderr


def test_it_can_write_in_its_own_folder_unless_it_is_read_only(podman):
    demo = "demo", "--seconds=1", "--request-log=requests.jsonl"
    done = podman.run(arguments=demo, read_only=False)
    assert done.returncode == 0, done.stderr
    assert "Read-only file system" in podman.run(arguments=demo).stderr


def test_a_long_budget_has_its_time_zones_and_a_temporary_folder(podman, tmp_path):
    requests = 250_000
    line = (
        '{"v":1,"time":"2026-01-05T20:00:00.%06dZ","upstream":"chat","slo":"default",'
        '"outcome":"completed","verdict":"good","elapsed_seconds":1.0}\n'
    )
    (tmp_path / "log").write_text("".join(line % count for count in range(requests)))

    def budget(*flags, **options):
        arguments = "budget", "/log", "--time-zone=Asia/Tokyo", "--format=json"
        mount = f"--volume={tmp_path / 'log'}:/log:ro"
        return podman.run(mount, *flags, arguments=arguments, **options)

    assert "set TMPDIR" in budget().stderr
    for done in budget(read_only=False), budget("--tmpfs=/tmp"):
        assert done.returncode == 0, done.stderr
        days = {row["day"]: row["judged"] for row in json.loads(done.stdout)["rows"] if row["day"]}
        assert days == {"2026-01-06": requests}
