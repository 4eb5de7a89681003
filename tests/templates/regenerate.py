"""Renders every case through every template with transformers, and writes expected.json.

    pip install transformers jinja2
    python tests/templates/regenerate.py [FOLDER]

The templates in this folder were written for these tests. FOLDER may hold others instead.
A case is the body of an OpenAI chat request, and a template that refuses it gives null.
"""

import json
import re
import sys
from copy import deepcopy
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers.utils import chat_template_utils

HERE = Path(__file__).parent
NOW = datetime(2026, 3, 7, 9, 5, 1, tzinfo=UTC)
LOOPS_OVER_PARTS = re.compile(r"for \w+ in [\w.\[\]'\"]*content\b")


def as_served(message: dict[str, Any], takes_parts: bool) -> dict[str, Any]:
    """The message as a server hands it to the template."""
    message = deepcopy(message)
    message["content"] = message.get("content") or ""
    if isinstance(message["content"], list) and not takes_parts:
        message["content"] = "\n".join(part["text"] for part in message["content"])
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return message


def render(template: str, request: dict[str, Any]) -> str | None:
    takes_parts = LOOPS_OVER_PARTS.search(template) is not None
    options = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>", **request}
    options |= options.pop("chat_template_kwargs", {})
    messages = [as_served(message, takes_parts) for message in options.pop("messages")]
    try:
        rendered: Any = chat_template_utils.render_jinja_template(
            [messages], chat_template=template, **options
        )
    except Exception as error:
        print(f"refused: {error}".splitlines()[0], file=sys.stderr)
        return None
    return str(rendered[0][0])


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE
    cases = json.loads((HERE / "cases.json").read_text("utf-8"))
    with patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = NOW
        expected = {
            path.name: {name: render(path.read_text("utf-8"), case) for name, case in cases.items()}
            for path in sorted(folder.glob("*.jinja"))
        }
    text = json.dumps(expected, ensure_ascii=False, indent=2)
    (folder / "expected.json").write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
