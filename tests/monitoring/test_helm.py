"""The Helm chart: what it renders, what it refuses, and a tap that runs on its file."""

import json
import shutil
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
import yaml

from fleet import Tap
from project import (
    ALERTS,
    CONFIG,
    DASHBOARDS,
    ROOT,
    RULES,
    TOKENTAP,
    by_kind_and_name,
    example,
    run,
)
from servers import Servers, free_port
from upstream import Upstream

CHART = CONFIG / "helm/tokentap"
IMAGE = "--set=image.repository=registry.example/tokentap"
LEAST = {"upstream": {"url": "http://vllm:8000"}}
MONITORED = example("The Helm chart")
SECOND_PORT = {"name": "hosted", "url": "https://llm.example", "listen": "0.0.0.0:8410"}
# The values that no example in the docs sets.
THE_REST = {
    "image": {"tag": "1.0@sha256:" + "0" * 64, "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "registry"}],
    "config": {
        "listen": "0.0.0.0:9000",
        "admin_listen": "0.0.0.0:9001",
        "upstream": [SECOND_PORT | {"name": "same-port", "path_prefix": "/v2"}, SECOND_PORT],
    },
    "replicas": 1,
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
    "podMonitor": {"enabled": True, "interval": "10s"},
    "dashboards": {"enabled": True, "annotations": {"grafana_folder": "LLM"}},
    "networkPolicy": {"enabled": True, "scrapers": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "envFrom": [{"secretRef": {"name": "collector"}}],
    "podSecurityContext": {"runAsUser": 1000660000, "fsGroup": None},
    "podLabels": {"team": "search"},
    "podAnnotations": {"a": "b"},
    "serviceAccountName": "tap",
    "priorityClassName": "high",
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "topologySpreadConstraints": [
        {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        | {"labelSelector": {"matchLabels": {"team": "search"}}}
    ],
}
VALUES = {
    "least": LEAST,
    "monitored": MONITORED,
    "hosted": example("A hosted API"),
    "secrets": example("Certificates and secrets"),
    "ipv6": example("IPv6"),
    "rest": THE_REST,
}


def helm(*arguments, values):
    return run("helm", *arguments, IMAGE, "--values=-", input=yaml.dump(values))


def render(values, *flags, chart=CHART):
    return by_kind_and_name(helm("template", "llm", chart, *flags, values=values))


def spec(objects, kind):
    return objects[kind, "llm-tokentap"]["spec"]


def toml(objects):
    return objects["ConfigMap", "llm-tokentap"]["data"]["tokentap.toml"]


def start_tap(servers, upstream_url, host):
    """Runs a tap on the chart's file, and returns its process and its two ports."""
    port, admin = free_port(), free_port()
    addresses = {"listen": f"{host}:{port}", "admin_listen": f"{host}:{admin}"}
    file = servers.folder / "tokentap.toml"
    file.write_text(toml(render({"upstream": {"url": upstream_url}, "config": addresses})))
    process = servers.start("tap", TOKENTAP, "--config", file)
    servers.wait_for("the tap", lambda: is_ready(f"127.0.0.1:{admin}"))
    return process, port, admin


def is_ready(admin):
    try:
        return urlopen(f"http://{admin}/readyz").status == 200
    except HTTPError:
        return False


def total(admin, metric, label=""):
    lines = urlopen(f"http://{admin}/metrics").read().decode().splitlines()
    samples = [line for line in lines if line.startswith(metric + "{") and label in line]
    return sum(float(sample.split()[-1]) for sample in samples)


def completed(admin):
    return total(admin, "tokentap_requests_total", 'outcome="completed"')


def ask(address):
    Tap(address, None, None).ask("chat", "llama", "acme", "answer")


@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize("name", VALUES)
def test_the_cluster_and_the_tap_accept_what_is_rendered(cluster, tmp_path, name):
    namespace = f"helm-{name}"
    objects = render(VALUES[name], f"--namespace={namespace}")
    cluster.add_namespace(namespace, "restricted")
    cluster.validate(objects.values(), namespace)

    run(
        *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=tap"),
        *("-keyout", tmp_path / "tls.key", "-out", tmp_path / "tls.crt"),
    )
    (tmp_path / "tokentap.toml").write_text(toml(objects).replace("/etc/tls", str(tmp_path)))
    run(TOKENTAP, "check", "--config", tmp_path / "tokentap.toml")


@pytest.mark.xdist_group("cluster")
def test_helm_installs_it_and_a_new_configuration_rolls_the_pods(cluster):
    cluster.add_namespace("installed", "restricted")
    release = "tokentap", CHART, "--namespace=installed", f"--kubeconfig={cluster.kubeconfig}"
    assert "http://tokentap.installed.svc:8400" in helm("install", *release, values=LEAST)
    helm("upgrade", *release, values={"upstream": LEAST["upstream"] | {"slots": 256}})
    deployment = cluster.get("deployment/tokentap", "--namespace=installed")
    assert deployment["metadata"]["generation"] == 2


def test_every_key_of_the_file_can_be_set_and_keeps_its_type():
    """A new key of config/full.toml needs a line in values.schema.json."""
    text = (CONFIG / "full.toml").read_text().replace('listen = "127.0.0.1', 'listen = "0.0.0.0')
    config = tomllib.loads(text)
    # Helm would write this number as 4.2e+07, and these characters mean something to it or to TOML.
    config["upstream"][0] |= {"kv_tokens": 42_000_000, "info": {"a.b": '{{ "é" }} <\\>\n# 🙂'}}
    rendered = tomllib.loads(toml(render({"config": config, "replicas": 1})))
    # As JSON, 1 and 1.0 differ.
    assert json.dumps(rendered, sort_keys=True) == json.dumps(config, sort_keys=True)


def test_the_taps_share_the_pools_cost():
    costs = {"accelerators": 3, "cost_per_hour": 10}
    values = {"upstream": LEAST["upstream"] | costs, "config": {"upstream": [SECOND_PORT | costs]}}
    upstreams = tomllib.loads(toml(render(values)))["upstream"]
    assert [(it["accelerators"], it["cost_per_hour"]) for it in upstreams] == [(1.5, 5)] * 2


def test_the_upstream_takes_only_what_the_others_leave():
    settings = tomllib.loads(toml(render(LEAST | {"config": {"upstream": [SECOND_PORT]}})))
    assert [upstream["name"] for upstream in settings["upstream"]] == ["hosted", "default"]


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"upstream": {"url": ""}}, "set upstream.url"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"podMonitor": {"enable": True}}, "enable"),
        ({"podMonitor": {"interval": "2m"}}, "interval"),
        ({"networkPolicy": {"clients": [{"podSelector": {"app": "web"}}]}}, "clients"),
        ({"config": {"slo": [{"name": "chat", "ttfb": "1s"}]}}, "ttfb"),
        ({"config": {"slo": [{"name": "chat", "max_gap": False}]}}, "max_gap"),
        ({"config": {"listen": "127.0.0.1:8400"}}, "listen"),
        ({"config": {"shutdown": {"drain": "1m 30s"}}}, "drain"),
    ],
)
def test_a_mistake_is_refused_by_its_name(values, error):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{error}"):
        render(LEAST | values)


def test_the_package_holds_the_projects_rules_and_dashboards(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    objects = render(MONITORED, chart=tmp_path / f"tokentap-{version}.tgz")
    [tap] = spec(objects, "Deployment")["template"]["spec"]["containers"]
    assert tap["image"] == f"registry.example/tokentap:{version}"
    assert spec(objects, "PrometheusRule") == yaml.safe_load(RULES.read_text())
    for name, dashboard in DASHBOARDS.items():
        found = objects["ConfigMap", f"llm-tokentap-{name}"]
        assert json.loads(found["data"][f"tokentap-{name}.json"]) == dashboard
        assert found["metadata"]["labels"]["grafana_dashboard"] == "1"


@pytest.mark.parametrize("link", ["files/rules.yml", "files/dashboards/tap.json"])
def test_a_checkout_without_links_is_refused(tmp_path, link):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / link).write_text(str((CHART / link).readlink()))
    with pytest.raises(AssertionError, match=r"core\.symlinks"):
        render(MONITORED, chart=chart)


def test_the_alerts_link_to_your_runbook():
    url = "https://wiki.example/tap?page=runbook"
    objects = render(LEAST | {"rules": {"enabled": True, "runbookUrl": url}})
    rules = [rule for group in spec(objects, "PrometheusRule")["groups"] for rule in group["rules"]]
    links = [rule["annotations"]["runbook_url"] for rule in rules if "alert" in rule]
    assert links == [f"{url}#{name.lower()}" for name in ALERTS]


def test_traffic_and_scrapes_reach_their_own_ports():
    objects = render(THE_REST)
    pod = spec(objects, "Deployment")["template"]
    [tap] = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in tap["ports"]}
    service, monitor, policy = (
        spec(objects, kind) for kind in ("Service", "PodMonitor", "NetworkPolicy")
    )
    routes = [(port["port"], ports[port["targetPort"]]) for port in service["ports"]]
    assert routes == [(80, 9000), (8410, 8410)]
    assert [ports[scrape["port"]] for scrape in monitor["podMetricsEndpoints"]] == [9001]
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert ports[tap[probe]["httpGet"]["port"]] == 9001
    assert policy["ingress"] == [
        {"from": [{"podSelector": {}}], "ports": [{"port": 9000}, {"port": 8410}]},
        {"from": THE_REST["networkPolicy"]["scrapers"], "ports": [{"port": 9001}]},
    ]
    selectors = policy["podSelector"], monitor["selector"], {"matchLabels": service["selector"]}
    for selector in selectors:
        assert selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_the_policy_admits_nobody_without_peers_and_keeps_dns_with_egress():
    closed = {"enabled": True, "clients": [], "scrapers": []}
    policy = spec(render(LEAST | {"networkPolicy": closed}), "NetworkPolicy")
    assert (policy["policyTypes"], policy["ingress"]) == (["Ingress"], None)
    policy = spec(render(VALUES["hosted"]), "NetworkPolicy")
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    assert [port["port"] for rule in policy["egress"] for port in rule["ports"]] == [53, 53, 443]


def test_native_histograms_do_not_displace_the_classic_ones():
    values = MONITORED | {"config": {"metrics": {"native_histograms": True}}}
    assert spec(render(values), "PodMonitor")["scrapeClassicHistograms"]


@pytest.mark.parametrize(
    ("stages", "seconds"),
    [({}, 630), ({"delay": "500ms", "drain": "1.5h", "linger": "2min"}, 5521)],
)
def test_the_grace_period_outlasts_the_shutdown(stages, seconds):
    pod = spec(render(LEAST | {"config": {"shutdown": stages}}), "Deployment")["template"]
    assert pod["spec"]["terminationGracePeriodSeconds"] == seconds + 10


def test_a_tap_that_is_stopped_loses_no_request_and_no_count(tmp_path):
    with Servers(tmp_path) as servers, ThreadPoolExecutor() as pool:
        upstream = servers.enter_context(Upstream())
        process, *ports = start_tap(servers, upstream.url, "0.0.0.0")
        traffic, admin = (f"127.0.0.1:{port}" for port in ports)

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports[0])) != 0

        upstream.working.clear()
        try:
            early = pool.submit(ask, traffic)
            servers.wait_for("a request", lambda: total(admin, "tokentap_requests_in_flight"))
            process.terminate()
            servers.wait_for("the probe to fail", lambda: not is_ready(admin))
            late = pool.submit(ask, traffic)
            servers.wait_for("the drain", is_closed)
        finally:
            upstream.working.set()
        for request in early, late:
            request.result()
        servers.wait_for("both to be counted", lambda: completed(admin) == 2)


def test_a_tap_on_ipv6_serves_both_families(tmp_path):
    with Servers(tmp_path) as servers:
        upstream = servers.enter_context(Upstream())
        # The upstream has only IPv4, so a second tap gives it an IPv6 address.
        relay = f"[::1]:{free_port()}"
        flags = f"--upstream={upstream.url}", f"--listen={relay}", "--admin-listen=127.0.0.1:0"
        servers.start("relay", TOKENTAP, *flags)
        servers.url("relay", "admin on")
        _, port, admin = start_tap(servers, f"http://{relay}", "[::]")
        for host in "[::1]", "127.0.0.1":
            assert is_ready(f"{host}:{admin}")
            ask(f"{host}:{port}")
        servers.wait_for("both to be counted", lambda: completed(f"[::1]:{admin}") == 2)
