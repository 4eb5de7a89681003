"""The kustomize files, and the workloads to which they add the tap."""

import shutil
import tomllib

import pytest
import yaml

from project import CONFIG, ROOT, RULES, example, kustomize, run

pytestmark = pytest.mark.xdist_group("cluster")

KUBERNETES = CONFIG / "kubernetes"
IMAGE = "YOUR_REGISTRY/tokentap:0.1.0"
ONE_AT_A_TIME = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}


@pytest.fixture(scope="module")
def base():
    return kustomize(KUBERNETES / "base")


@pytest.fixture(scope="module")
def pod(base):
    return base["Deployment", "vllm"]["spec"]["template"]


@pytest.fixture(scope="module")
def settings(base):
    return tomllib.loads(base["ConfigMap", "tokentap"]["data"]["tokentap.toml"])


@pytest.fixture
def overlay(tmp_path):
    """Builds a kustomization of the docs, with these objects as its resources."""
    shutil.copytree(KUBERNETES, tmp_path / "PATH_TO/config/kubernetes")

    def overlay(heading, objects, *components, **fields):
        file = example(heading) | {"resources": ["mine.yaml"]} | fields
        file["components"] += [f"PATH_TO/config/kubernetes/{name}" for name in components]
        (tmp_path / "mine.yaml").write_text(yaml.dump_all(objects))
        (tmp_path / "kustomization.yaml").write_text(yaml.dump(file))
        return kustomize(tmp_path)

    return overlay


def template(labels, **spec):
    spec = {"containers": [{"name": "vllm", "image": "any"}]} | spec
    return {"metadata": {"labels": labels}, "spec": spec}


def workload(kind, name, labels, **pod):
    selector = {"app": name}
    spec = {"selector": {"matchLabels": selector}, "template": template(selector, **pod)}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


def as_pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}


def stopping(spec):
    return spec["containers"][0]["lifecycle"], spec["terminationGracePeriodSeconds"]


def names(items):
    return [item["name"] for item in items]


@pytest.mark.parametrize(
    ("folder", "place"),
    [
        (KUBERNETES / "base", "plain"),
        (KUBERNETES / "autoscaling", "inference"),
        (ROOT / "dashboards", "grafana"),
    ],
)
def test_the_manifests_are_accepted(cluster, folder, place):
    cluster.add_namespace(place, "baseline")
    cluster.validate(kustomize(folder).values(), place)


def test_the_api_server_refuses_a_misspelt_field(cluster, base):
    service = base["Service", "vllm"]
    with pytest.raises(AssertionError, match=r'unknown field "spec\.selecter"'):
        cluster.create([service | {"spec": service["spec"] | {"selecter": {}}}], "--dry-run=server")


def test_the_tap_meets_the_restricted_pod_security_standard(cluster, pod):
    [tap] = pod["spec"]["initContainers"]
    server = {"name": "server", "image": "any", "securityContext": tap["securityContext"]}
    cluster.add_namespace("strict", "restricted")
    cluster.create([as_pod(pod["spec"] | {"containers": [server]})], "--namespace=strict")
    assert tap["securityContext"]["readOnlyRootFilesystem"]


def test_the_prometheus_rule_is_the_rules_file(base, tmp_path):
    run(KUBERNETES / "generate", tmp_path / "rules.yaml")
    shipped = (KUBERNETES / "base/rules.yaml").read_text()
    assert (tmp_path / "rules.yaml").read_text() == shipped, "run config/kubernetes/generate"
    assert base["PrometheusRule", "tokentap"]["spec"] == yaml.safe_load(RULES.read_text())


def test_traffic_and_scrapes_reach_the_tap(base, pod, settings):
    [tap], [vllm] = pod["spec"]["initContainers"], pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in tap["ports"]}
    service, monitor = base["Service", "vllm"]["spec"], base["PodMonitor", "tokentap"]["spec"]
    assert tap["restartPolicy"] == "Always"
    assert settings["listen"] == f"0.0.0.0:{service['ports'][0]['targetPort']}"
    assert settings["upstream"][0]["url"] == f"http://127.0.0.1:{vllm['ports'][0]['containerPort']}"
    admin = [
        tap[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")
    ]
    admin.append(ports[monitor["podMetricsEndpoints"][0]["port"]])
    assert {f"0.0.0.0:{port}" for port in admin} == {settings["admin_listen"]}
    for selector in service["selector"], monitor["selector"]["matchLabels"]:
        assert selector.items() <= pod["metadata"]["labels"].items()


def test_the_server_is_scraped_past_the_tap_and_outside_its_job(base, pod):
    [vllm] = pod["spec"]["containers"]
    monitor = base["PodMonitor", "vllm"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert [scrape["port"] for scrape in monitor["podMetricsEndpoints"]] == [
        vllm["ports"][0]["name"]
    ]
    assert len(base["PodMonitor", "tokentap"]["spec"]["podMetricsEndpoints"]) == 1


def test_the_grace_period_fits_the_drain(base, pod, settings):
    [vllm] = pod["spec"]["containers"]
    flags = dict(argument.split("=") for argument in vllm["args"] if "=" in argument)
    server = vllm["lifecycle"]["preStop"]["sleep"]["seconds"] + int(flags["--shutdown-timeout"])
    stages = {stage: int(time.removesuffix("s")) for stage, time in settings["shutdown"].items()}
    assert server + sum(stages.values()) < pod["spec"]["terminationGracePeriodSeconds"]
    [scrape] = base["PodMonitor", "tokentap"]["spec"]["podMetricsEndpoints"]
    assert stages["linger"] > int(scrape["interval"].removesuffix("s"))


def test_the_tap_reads_the_model_where_the_server_keeps_it(pod):
    [tap], [vllm] = pod["spec"]["initContainers"], pod["spec"]["containers"]
    [home] = vllm["env"]
    [models] = [mount for mount in vllm["volumeMounts"] if mount["mountPath"] == home["value"]]
    assert home in tap["env"]
    assert models | {"readOnly": True} in tap["volumeMounts"]


def test_the_tap_is_told_its_pod_and_names_the_upstream_after_the_workload(pod, settings):
    [tap] = pod["spec"]["initContainers"]
    name = {"fieldRef": {"fieldPath": "metadata.name"}}
    assert {"name": "TOKENTAP_INSTANCE", "valueFrom": name} in tap["env"]
    assert names(settings["upstream"]) == ["{workload}"]


def test_a_hung_server_can_be_restarted(cluster, overlay, settings):
    built = overlay("The sidecar", [workload("StatefulSet", "hangs", {})], "restart-when-hung")
    cluster.validate([built["StatefulSet", "hangs"]], "default")
    [server] = built["StatefulSet", "hangs"]["spec"]["template"]["spec"]["containers"]
    assert settings["admin_listen"] == f"0.0.0.0:{server['livenessProbe']['httpGet']['port']}"


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_the_tap_joins_what_a_pod_already_has(cluster, overlay, kind):
    # Their names contain the tap's, which must not make it replace them.
    download = {"name": "tokentap-download", "image": "any"}
    volume = {"name": "tokentap-certificates", "emptyDir": {}}
    mine = workload(kind, "mine", {}, initContainers=[download], volumes=[volume])
    other = workload(kind, "other", {"tokentap": "skip"})
    built = overlay("The sidecar", [mine, other])
    cluster.validate([built[kind, "mine"]], "default")
    pod = built[kind, "mine"]["spec"]["template"]
    assert pod["metadata"]["labels"] == {"app": "mine", "tokentap": "sidecar"}
    assert [container["image"] for container in pod["spec"]["initContainers"]] == [IMAGE, "any"]
    assert names(pod["spec"]["volumes"]) == ["tokentap", "tokentap-certificates"]
    assert pod["spec"]["containers"] == mine["spec"]["template"]["spec"]["containers"]
    assert built[kind, "other"] == other


def test_only_the_leader_of_a_group_gets_a_tap(cluster, overlay):
    volumes = [{"name": "shm", "emptyDir": {}}]
    group = {
        "leaderTemplate": template({"role": "leader"}, volumes=volumes),
        "workerTemplate": template({"role": "worker"}),
    }
    mine = {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": {"name": "vllm"},
        "spec": {"leaderWorkerTemplate": group},
    }
    built = overlay("The sidecar", [mine], namePrefix="big-")
    templates = built["LeaderWorkerSet", "big-vllm"]["spec"]["leaderWorkerTemplate"]
    leader = templates["leaderTemplate"]
    assert templates["workerTemplate"] == group["workerTemplate"]
    assert leader["metadata"]["labels"] == {"role": "leader", "tokentap": "sidecar"}
    assert [tap["image"] for tap in leader["spec"]["initContainers"]] == [IMAGE]
    settings = {"name": "tokentap", "configMap": {"name": "big-tokentap"}}
    assert leader["spec"]["volumes"] == [*volumes, settings]
    cluster.create([as_pod(leader["spec"])], "--dry-run=server")


def test_only_the_engines_of_the_production_stack_get_a_tap(cluster, overlay, pod):
    # Charts often render a list that has no items as null.
    engine = workload("Deployment", "engine", {"model": "qwen"}, volumes=None, initContainers=None)
    router = workload("Deployment", "router", {"release": "router"})
    built = overlay("vLLM's production stack", [engine, router], "no-spare-gpu")
    cluster.validate(built.values(), "default")
    assert built["Deployment", "router"]["spec"] == router["spec"]
    assert built["Deployment", "engine"]["spec"]["strategy"] == ONE_AT_A_TIME
    spec = built["Deployment", "engine"]["spec"]["template"]["spec"]
    assert [tap["image"] for tap in spec["initContainers"]] == [IMAGE]
    assert stopping(spec) == stopping(pod["spec"])


def test_kserve_sends_traffic_to_the_tap_and_probes_to_the_server(cluster, pod, settings):
    built = kustomize(KUBERNETES / "kserve")
    spec = built["InferenceService", "vllm"]["spec"]["predictor"]
    assert spec.pop("labels") == built["PodMonitor", "tokentap"]["spec"]["selector"]["matchLabels"]
    cluster.create([as_pod(spec)], "--dry-run=server")
    [server], [tap] = spec["containers"], spec["initContainers"]
    assert settings["listen"] == f"0.0.0.0:{server['ports'][0]['containerPort']}"
    assert names(tap["ports"]) == ["tap-admin"]
    [vllm] = pod["spec"]["containers"]
    for field in "image", "args", "readinessProbe":
        assert server[field] == vllm[field]
    assert stopping(spec) == stopping(pod["spec"])


def test_an_update_can_do_without_a_spare_gpu(cluster, overlay):
    mine = workload("Deployment", "full", {})
    mine["spec"]["strategy"] = {"type": "Recreate"}
    service = yaml.safe_load((KUBERNETES / "kserve/inferenceservice.yaml").read_text())
    built = overlay("The sidecar", [mine, service], "no-spare-gpu")
    cluster.validate([built["Deployment", "full"]], "default")
    assert built["Deployment", "full"]["spec"]["strategy"] == ONE_AT_A_TIME
    predictor = built["InferenceService", "vllm"]["spec"]["predictor"]
    assert predictor["deploymentStrategy"] == ONE_AT_A_TIME
