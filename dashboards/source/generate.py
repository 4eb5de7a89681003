"""Writes the dashboards' JSON into dashboards/, or into the folder given."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

import capacity
import overview
import tap


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parent.parent
    for module in (overview, capacity, tap):
        text = json.dumps(module.build(), cls=JSONEncoder, indent=2, sort_keys=True)
        (folder / f"{module.__name__}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
