"""Where the project's files are, and how the tests read them."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / "config"
RULES = CONFIG / "prometheus/rules.yml"
TOKENTAP = Path(os.environ.get("TOKENTAP", ROOT / "target/debug/tokentap")).resolve()
DASHBOARDS = {
    file.stem: json.loads(file.read_text()) for file in sorted(ROOT.glob("dashboards/*.json"))
}
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def is_of_an_engine(query):
    """Whether it reads a server's own metrics. tests/engines runs those against the servers."""
    return "vllm:" in query or "sglang:" in query


def is_scripted(query):
    """Whether it needs a forecast, an incident or a real engine, which test_scripted.py scripts."""
    return bool(re.search(r"forecast|utilization|headroom|incident|upstream_(slots|kv)", query))


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def by_kind_and_name(manifests):
    objects = filter(None, yaml.safe_load_all(manifests))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


def kustomize(folder):
    """The objects that a kustomization builds, by kind and name."""
    return by_kind_and_name(run("kubectl", "kustomize", folder))


def example(heading):
    """The first YAML below this heading of docs/deploy.md."""
    section = (ROOT / "docs/deploy.md").read_text().split(f"# {heading}\n")[1]
    return yaml.safe_load(section.split("```yaml\n")[1].split("```")[0])
