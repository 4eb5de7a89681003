"""The sidecar of config/kubernetes, as far as `podman kube play` can run it.

podman has no native sidecars, so the tap is an ordinary container. It would make each probe with a
curl in the image, so the test makes them from outside, as a kubelet does. The server is not in the
pod, but shares its network.
"""

import yaml

from containers import IMAGE, SIDECAR, Container, chat, memory_limit, restricted, status

# As the Deployment `chat` would name it.
POD = "chat-7d9f86c5b4-x2kqz"


def test_the_sidecar_passes_its_probes_meters_and_lingers(podman, servers, llama, tmp_path):
    template = yaml.safe_load((SIDECAR / "pod.yaml").read_text())["template"]
    [sidecar] = template["spec"].pop("initContainers")
    probes = {
        kind: "http://127.0.0.1:{port}{path}".format(**sidecar.pop(f"{kind}Probe")["httpGet"])
        for kind in ("startup", "readiness", "liveness")
    }
    # podman refuses them on the host's network.
    del sidecar["ports"]
    sidecar |= {"image": IMAGE, "imagePullPolicy": "Never"}
    spec = template["spec"] | {"containers": [sidecar], "hostNetwork": True}
    file = {"tokentap.toml": (SIDECAR / "tokentap.toml").read_text()}
    objects = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tokentap"}, "data": file},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": POD}, "spec": spec},
    ]
    (tmp_path / "pod.yaml").write_text(yaml.dump_all(objects))
    podman("kube", "play", "--build=false", tmp_path / "pod.yaml")

    tap = Container(podman, servers, f"{POD}-tokentap")
    assert tap.restrictions() == restricted(memory_limit(sidecar))
    assert [status(url) for url in probes.values()] == [200] * 3

    tokens = chat()[-1]["usage"]["completion_tokens"]
    tap.wait_for("the count", lambda: tap.metric("output_tokens_total", upstream="chat") == tokens)

    podman("kill", "--signal=TERM", tap.name)
    tap.wait_for("the shutdown", lambda: status(probes["readiness"]) == 503)
    assert status(probes["liveness"]) == 200
    assert tap.metric("output_tokens_total", upstream="chat") == tokens
