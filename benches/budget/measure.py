"""Measures `tokentap budget`: its speed beside DuckDB, or its memory on a very long log."""

import argparse
import csv
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import logs

TOKENTAP = os.environ["TOKENTAP"]
SQL = Path(__file__).parents[2] / "config/sql"
# It leaves out the time that Python takes to start and to load DuckDB.
DUCKDB = """
import duckdb, sys, time
database = duckdb.connect()
database.execute("SET enable_progress_bar = false; SET VARIABLE logs = ?", [sys.argv[3:]])
wall, cpu = time.monotonic(), time.process_time()
database.execute(sys.argv[1])
database.sql(sys.argv[2]).write_csv("/dev/stdout", use_tmp_file=False)
print(time.monotonic() - wall, time.process_time() - cpu, file=sys.stderr)
"""


@dataclass
class Run:
    wall: float
    cpu: float
    mebibytes: float
    output: str
    errors: str


def run(command: list[str], feed: Iterator[bytes] | None = None) -> Run:
    """GNU time starts the command, since a child of Python inherits Python's peak memory."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        timed = ["/usr/bin/time", "--format", "%U %S %M", *command]
        started = time.monotonic()
        with subprocess.Popen(timed, stdin=subprocess.PIPE, stdout=output, stderr=errors) as child:
            assert child.stdin
            child.stdin.writelines(feed or ())
        wall = time.monotonic() - started
        output.seek(0)
        errors.seek(0)
        said, _, usage = errors.read().decode().strip().rpartition("\n")
        assert child.returncode == 0, said
        user, system, peak = map(float, usage.split())
        return Run(wall, user + system, peak / 1024, output.read().decode(), said)


def duckdb(query: str, paths: list[str]) -> Run:
    found = run([sys.executable, "-c", DUCKDB, (SQL / "duckdb.sql").read_text(), query, *paths])
    found.wall, found.cpu = map(float, found.errors.split()[-2:])
    return found


def counts(table: str) -> list[list[str]]:
    keys = ("upstream", "slo", "group", "day", "judged", "misses")
    return [[row[key] for key in keys] for row in csv.DictReader(io.StringIO(table))]


def speed(lines: int, files: int, rounds: int) -> None:
    query = (SQL / "budget.sql").read_text()
    with tempfile.TemporaryDirectory() as folder:
        plain = [f"{folder}/tap-{number}.jsonl" for number in range(files)]
        for number, path in enumerate(plain):
            with Path(path).open("w") as file:
                file.writelines(logs.lines(number, lines // files))
        subprocess.run(["zstd", "--quiet", *plain], check=True)
        size = sum(Path(path).stat().st_size for path in plain)
        print(f"{lines:,} lines of {size // lines:,} bytes in {files} files, median of {rounds}\n")
        print("| Files | Program | Seconds | CPU seconds | MiB |\n|---|---|---|---|---|")
        for form, paths in (("plain", plain), ("zstd", [f"{path}.zst" for path in plain])):
            runs: dict[str, list[Run]] = {}
            for _ in range(rounds):
                budget = [TOKENTAP, "budget", *paths, "--by", "tenant", "--format", "csv"]
                latest = {
                    "`tokentap budget`": run(budget),
                    "DuckDB": duckdb(query, paths),
                    "DuckDB, counting copies twice": duckdb(query.replace("DISTINCT", ""), paths),
                }
                first, *others = (counts(one.output) for one in latest.values())
                assert all(other == first for other in others), "the answers differ"
                latest["`tokentap report`"] = run([TOKENTAP, "report", *paths])
                for name, one in latest.items():
                    runs.setdefault(name, []).append(one)
            for name, all_runs in runs.items():
                columns = zip(
                    *((one.wall, one.cpu, one.mebibytes) for one in all_runs), strict=True
                )
                wall, cpu, memory = map(statistics.median, columns)
                print(f"| {form} | {name} | {wall:.2f} | {cpu:.2f} | {memory:.0f} |", flush=True)


def memory(lines: int) -> None:
    """Pipes in 40 taps' logs of a month, one after another, and then a tenth of them again."""
    per_day = lines // 40 // 31
    day = "".join(
        f'{{"v":1,"time":"DAY{logs.START + timedelta(days=number / per_day):T%T.%f}Z",'
        f'"instance":"TAP","upstream":"a","labels":{{"tenant":"t{number % 50}"}},'
        f'"outcome":"completed","verdict":"good","elapsed_seconds":1}}\n'
        for number in range(per_day)
    ).encode()
    taps = [*range(40), 30, 20, 10, 0]
    feed = (
        day.replace(b"DAY", b"2026-03-%02d" % date).replace(b"TAP", b"%03d" % tap)
        for tap in taps
        for date in range(31, 0, -1)
    )
    found = run([TOKENTAP, "budget", "-", "--by", "tenant", "--format", "csv"], feed)
    judged = sum(int(row[4]) for row in counts(found.output) if not row[3])
    assert judged == per_day * 31 * 40, judged
    read = per_day * 31 * len(taps)
    print(
        f"{judged:,} requests in {read:,} lines: {found.mebibytes:.0f} MiB, {found.cpu:.0f} s CPU"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--lines", type=int, help="default: 1 million, or 100 million for memory")
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "speed":
        speed(arguments.lines or 1_000_000, arguments.files, arguments.rounds)
    else:
        memory(arguments.lines or 100_000_000)
