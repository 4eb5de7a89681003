"""Alerts that fire within a test's time."""

import re

SPEED_UP = 30


def shorten(text: str) -> str:
    """Divides every range, offset and timer. Labels such as window="5m" stay."""

    def shorter(match: re.Match[str]) -> str:
        seconds = int(match[2]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[3]]
        return f"{match[1]}{seconds * 1000 // SPEED_UP}ms"

    return re.sub(r"(\[|offset |for: |interval: |wait: )(\d+)([smhd])\b", shorter, text)
