"""The shipped SQL gives the rows of `tokentap budget`, also after the edits that it invites."""

import json
import os
import subprocess
from pathlib import Path

import duckdb
import logs
import pytest

PROJECT = Path(__file__).parents[2]
MAINTENANCE = "\"time\" >= '2026-03-10 02:00Z' AND \"time\" < '2026-03-11 04:00Z'"
CHOICES = {
    "as shipped": (["--by=tenant"], {}),
    "no groups": ([], {"labels['tenant']": "NULL"}),
    "a zone whose clocks change": (
        ["--by=instance", "--time-zone=America/New_York"],
        {"labels['tenant']": "instance", "'UTC'": "'America/New_York'"},
    ),
    "one customer, without maintenance": (
        ["--by=tenant", "--where=tenant=tenant-7", "--except=2026-03-10T02:00..2026-03-11T04:00"],
        {"WHERE true": f"WHERE labels['tenant'] = 'tenant-7' AND NOT ({MAINTENANCE})"},
    ),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory: pytest.TempPathFactory) -> list[str]:
    """Three taps' logs, a file that overlaps two of them, and a log of the first release."""
    folder = tmp_path_factory.mktemp("logs")
    files = [list(logs.lines(instance, 5000)) for instance in range(3)]
    for number, lines in enumerate([*files, files[0][4000:] + files[1][::3]]):
        (folder / f"{number}.jsonl").write_text("".join(lines))
    return [str(path) for path in (*folder.iterdir(), PROJECT / "tests/data/requests-v1.jsonl")]


@pytest.mark.parametrize("choice", CHOICES)
def test_the_sql_gives_the_same_rows(paths: list[str], choice: str) -> None:
    flags, edits = CHOICES[choice]
    query = (PROJECT / "config/sql/budget.sql").read_text()
    for old, new in edits.items():
        assert query.count(old) == 1
        query = query.replace(old, new)
    database = duckdb.connect()
    database.execute("SET VARIABLE logs = ?", [paths])
    database.execute((PROJECT / "config/sql/duckdb.sql").read_text())
    table = database.sql(query)
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]

    command = [os.environ["TOKENTAP"], "budget", *paths, *flags, "--format=json"]
    expected = json.loads(subprocess.check_output(command))["rows"]
    assert len(rows) == len(expected) > 50
    for row, other in zip(rows, expected, strict=True):
        assert list(row) == list(other)
        assert row | {"day": row["day"] and str(row["day"])} == pytest.approx(other, abs=1e-9)
