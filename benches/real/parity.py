"""Sends each outside tool's load through a tap to a real llama.cpp, and compares the two accounts
of every request. Exits 1 if they differ by more than the stated tolerance."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple
from urllib.request import urlopen

from inference import CHAT, models, start_llama
from servers import Servers
from tokentap import Record, Tap

INPUT, INPUT_DEVIATION, OUTPUT = 100, 60, 20
TOLERANCE_MS, TOLERANCE_SHARE = 2.0, 0.02


class Load(NamedTuple):
    url: str
    folder: Path
    requests: int
    concurrency: int
    ttft_ms: int
    tpot_ms: int


class Request(NamedTuple):
    input: int
    output: int
    ttft_ms: float
    tpot_ms: float

    @classmethod
    def logged(cls, record: Record) -> "Request":
        times = 1000 * record["ttft_seconds"], 1000 * record["tpot_seconds"]
        return cls(record["input_tokens"], record["output_tokens"], *times)


class Account(NamedTuple):
    """Requests by the id that the tap logs too, and the number judged good."""

    requests: dict[str, Request]
    good: int


def main() -> None:
    parser = argparse.ArgumentParser("benches/real/parity", description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the logs")
    parser.add_argument("--tool", choices=TOOLS, action="append", help="default: both")
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--concurrency", type=int, default=1)
    options = parser.parse_args()
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="tokentap-parity-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {folder}", flush=True)

    agreed = True
    with Servers(folder) as servers:
        llama = start_llama(servers, slots=options.concurrency)
        for name in options.tool or TOOLS:
            ttft, tpot = objectives(llama, options.concurrency)
            print(f"\nObjectives for {name}: TTFT {ttft} ms, TPOT {tpot} ms", flush=True)
            (folder / f"{name}-tap.jsonl").unlink(missing_ok=True)
            flags = f"--slo-ttft={ttft}ms", f"--slo-tpot={tpot}ms"
            tap = Tap(servers, llama, *flags, name=f"{name}-tap")
            load = Load(tap.url, folder / name, options.requests, options.concurrency, ttft, tpot)
            theirs = TOOLS[name](load)
            agreed &= compare(name, theirs, logged(tap.records(load.requests)))
    sys.exit(0 if agreed else "The accounts differ.")


def objectives(llama: str, concurrency: int) -> tuple[int, int]:
    """Near what this machine does for a mean prompt, so that some requests miss and some do not."""
    prompt = {"prompt": "word " * INPUT, "cache_prompt": False}
    body = json.dumps(prompt | {"n_predict": OUTPUT, "ignore_eos": True}).encode()
    timings = [json.load(urlopen(f"{llama}/completion", body))["timings"] for _ in range(5)]
    ttft = median(timing["prompt_ms"] for timing in timings)
    tpot = median(timing["predicted_per_token_ms"] for timing in timings)
    return round(ttft * concurrency), round(1.5 * tpot * concurrency)


def logged(records: list[Record]) -> Account:
    if failed := [record for record in records if record["outcome"] != "completed"]:
        sys.exit(f"{len(failed)} requests did not complete, the first being: {failed[0]}")
    requests = {record["request_id"]: Request.logged(record) for record in records}
    return Account(requests, sum(record["verdict"] == "good" for record in records))


def aiperf(load: Load) -> Account:
    run(
        load.folder,
        *("aiperf", "profile", "--url", load.url, "--model", CHAT, "--tokenizer", models() / CHAT),
        *("--endpoint-type", "chat", "--streaming", "--use-server-token-count"),
        *("--isl", INPUT, "--isl-stddev", INPUT_DEVIATION, "--osl", OUTPUT, "--random-seed", 1),
        *("--extra-inputs", "ignore_eos:true"),
        *("--concurrency", load.concurrency, "--request-count", load.requests),
        *("--goodput", f"time_to_first_token:{load.ttft_ms} inter_token_latency:{load.tpot_ms}"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none"),
        *("--artifact-dir", load.folder),
    )
    names = "input_sequence_length", "output_sequence_length"
    times = "time_to_first_token", "inter_token_latency"
    lines = (load.folder / "profile_export.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    if errors := [record["error"] for record in records if record.get("error")]:
        sys.exit(f"{len(errors)} of AIPerf's requests failed, the first with: {errors[0]}")
    requests = {
        record["metadata"]["x_request_id"]: Request(
            *(record["metrics"][name]["value"] for name in (*names, *times))
        )
        for record in records
    }
    summary = json.loads((load.folder / "profile_export_aiperf.json").read_text())
    return Account(requests, round(summary["good_request_count"]["avg"]))


def guidellm(load: Load) -> Account:
    prompts = f"prompt_tokens={INPUT},prompt_tokens_stdev={INPUT_DEVIATION},prompt_tokens_min=1"
    run(
        load.folder,
        *("guidellm", "run", "--backend", f"kind=openai_http,target={load.url},model={CHAT}"),
        *("--tokenizer", f"kind=huggingface_auto,model={models() / CHAT}"),
        *("--data", f"kind=synthetic_text,{prompts},output_tokens={OUTPUT}"),
        *("--profile", f"kind=concurrent,streams={load.concurrency}"),
        *("--constraint", f"kind=max_requests,count={load.requests}"),
        *("--metrics", f"kind=generative,slo.ttft_ms={load.ttft_ms},slo.tpot_ms={load.tpot_ms}"),
        *("--output", "kind=json,path=benchmarks.json", "--disable-progress"),
    )
    [benchmark] = json.loads((load.folder / "benchmarks.json").read_text())["benchmarks"]
    # GuideLLM's own `time_per_output_token_ms` includes the wait for the first token.
    names = "prompt_tokens", "output_tokens", "time_to_first_token_ms", "inter_token_latency_ms"
    requests = {
        request["response_id"]: Request(*(request[name] for name in names))
        for request in benchmark["requests"]["successful"]
    }
    metrics = benchmark["metrics"]
    return Account(requests, round(metrics["slo_attainment"] * metrics["slo_determined_requests"]))


TOOLS: dict[str, Callable[[Load], Account]] = {"aiperf": aiperf, "guidellm": guidellm}


def run(folder: Path, *command: object) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / "output.log").open("w") as log:
        words = [str(word) for word in command]
        if subprocess.call(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log):
            sys.exit(f"{command[0]} failed: see {log.name}")


def compare(tool: str, theirs: Account, ours: Account) -> bool:
    """Counts must be equal for each request, and times close in the mean."""
    if theirs.requests.keys() != ours.requests.keys():
        sys.exit(f"{tool} and the tap saw different requests.")
    pairs = [(request, ours.requests[key]) for key, request in theirs.requests.items()]
    findings = []

    def row(name: str, their: float, our: float, agrees: bool, remark: str = "") -> None:
        findings.append(agrees)
        finding = "agrees" if agrees else "DIFFERS"
        print(f"{name:<16}{their:>10g}{our:>10g}  {finding:<8} {remark}".rstrip(), flush=True)

    print(f"{f'{len(pairs)} requests':<16}{tool:>10}{'tokentap':>10}")
    for name, field in ("Input tokens", "input"), ("Output tokens", "output"):
        their, our = ([getattr(pair[side], field) for pair in pairs] for side in (0, 1))
        row(name, sum(their), sum(our), their == our)
    remark = "" if 0 < ours.good < len(pairs) else "but all or none shows little: run it again"
    row("Good requests", theirs.good, ours.good, theirs.good == ours.good, remark)
    for name, field in ("Mean TTFT, ms", "ttft_ms"), ("Mean TPOT, ms", "tpot_ms"):
        their, our = ([getattr(pair[side], field) for pair in pairs] for side in (0, 1))
        excess = [a - b for a, b in zip(their, our, strict=True)]
        row(
            *(name, round(mean(their), 2), round(mean(our), 2), close(mean(their), mean(our))),
            f"{sum(map(close, their, our))} requests agree; {tool} less the tap: "
            f"median {median(excess):+.2f}, from {min(excess):+.2f} to {max(excess):+.2f}",
        )
    return all(findings)


def close(theirs: float, ours: float) -> bool:
    return abs(theirs - ours) <= max(TOLERANCE_MS, TOLERANCE_SHARE * theirs)


if __name__ == "__main__":
    main()
