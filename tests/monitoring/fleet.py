"""Three taps, Prometheus and Alertmanager, on the shipped files with their times shortened."""

import json
import time
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlencode
from urllib.request import urlopen

import yaml

from project import CONFIG, RULES, TOKENTAP
from rules import shorten
from servers import PATIENCE, Servers, free_port
from upstream import Upstream, Webhook

JOB = "inference/tokentap"
SCRAPE = 0.5

# However loaded the machine is, the scripted answer is good as chat and a slow start as voice.
SETTINGS = """
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"

[[upstream]]
name = "vllm"
url = "{url}"
{costs}

[[slo]]
name = "voice"
match = {{ header = {{ x-class = "voice" }} }}
ttft = "100ms"
target = 0.9

[[slo]]
name = "chat"
match = {{ header = {{ x-class = "chat" }} }}
ttft = "60s"
tpot = "5s"
max_gap = "60s"
target = 0.8

[labels]
headers = {{ tenant = "x-tenant" }}
"""
# One tap states no costs, so its tokens must stay out of the figures that need them.
COSTS = ["accelerators = 2\ncost_per_hour = 4.0", "accelerators = 4\ncost_per_hour = 8.0", ""]


class Tap(NamedTuple):
    address: str
    instance: str
    upstream: Upstream

    def ask(self, slo, model, tenant, prompt):
        """Reads the whole answer, and returns how long that took."""
        start = time.monotonic()
        body = {"model": model, "stream": True, "messages": [{"role": "user", "content": prompt}]}
        headers = {"content-type": "application/json", "x-class": slo, "x-tenant": tenant}
        headers["x-request-id"] = "from-the-client"
        connection = HTTPConnection(self.address, timeout=3 * PATIENCE)
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        connection.getresponse().read()
        connection.close()
        return time.monotonic() - start


def start_tap(servers, name, costs, *flags):
    upstream = servers.enter_context(Upstream())
    file = servers.folder / f"{name}.toml"
    file.write_text(SETTINGS.format(url=upstream.url, costs=costs))
    servers.start(name, TOKENTAP, "--config", file, *flags)
    urls = (servers.url(name, words) for words in ("listening on", "admin on"))
    return Tap(*(url.removeprefix("http://") for url in urls), upstream)


class Fleet:
    def __init__(self, servers: Servers):
        self.servers = servers
        self.wait_for = servers.wait_for
        self.webhook = servers.enter_context(Webhook())
        self.taps = [start_tap(servers, f"tap{n}", costs) for n, costs in enumerate(COSTS)]
        self.prometheus = self.start_prometheus(self.start_alertmanager())
        self.wait_for("a scrape of every tap", lambda: len(self.query("tokentap_build_info")) == 3)

    def start_alertmanager(self):
        address = f"127.0.0.1:{free_port()}"
        text = (CONFIG / "prometheus/alertmanager.yml").read_text()
        text = shorten(text).replace("http://127.0.0.1:5001", self.webhook.url)
        self.servers.start(
            "alertmanager",
            *("prometheus-alertmanager", f"--config.file={self.write('alertmanager.yml', text)}"),
            *(f"--web.listen-address={address}", "--cluster.listen-address="),
            "--storage.path=alerts",
        )
        self.wait_for("Alertmanager", lambda: urlopen(f"http://{address}/-/ready").read())
        return address

    def start_prometheus(self, alertmanager):
        address = f"127.0.0.1:{free_port()}"
        settings = yaml.safe_load((CONFIG / "prometheus/prometheus.yml").read_text())
        settings["global"] = {
            "scrape_interval": f"{SCRAPE * 1000:.0f}ms",
            "evaluation_interval": "1s",
        }
        # Prometheus itself shares the job, and no panel may take it for a tap.
        targets = [{"targets": [*(tap.instance for tap in self.taps), address]}]
        tap_job = settings["scrape_configs"][0] | {"job_name": JOB, "static_configs": targets}
        settings["scrape_configs"] = [tap_job]
        settings["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager]}]
        self.write("rules.yml", shorten(RULES.read_text()))
        self.servers.start(
            "prometheus",
            *("prometheus", f"--config.file={self.write('prometheus.yml', yaml.dump(settings))}"),
            *(f"--web.listen-address={address}", "--storage.tsdb.path=samples"),
        )
        return address

    def write(self, name, text):
        (self.servers.folder / name).write_text(text)
        return self.servers.folder / name

    def api(self, path, **parameters):
        with urlopen(f"http://{self.prometheus}/api/v1/{path}?{urlencode(parameters)}") as answer:
            return json.load(answer)["data"]

    def query(self, query, **parameters):
        return self.api("query", query=query, **parameters)["result"]

    def pages(self, name, status):
        """The alerts of this name that the pager was sent with this status."""
        return [
            alert
            for path, alert in self.webhook.alerts
            if (path, alert["labels"]["alertname"], alert["status"]) == ("/page", name, status)
        ]

    def scraped(self, ended):
        """Waits until Prometheus knows of this many requests, and a later scrape of every tap."""
        self.wait_for("the counts", lambda: self.query(f"sum(tokentap_requests_total) == {ended}"))
        later = f"count(timestamp(tokentap_build_info) > {time.time() + SCRAPE}) == 3"
        self.wait_for("another scrape", lambda: self.query(later))
