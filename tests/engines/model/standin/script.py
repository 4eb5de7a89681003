"""What the stand-in model says, and how long a step takes.

It repeats one sentence up to the token limit, unless the prompt has one of these:

- `[say]TEXT[/say]` makes it say TEXT and stop. TEXT may have `<think>` and `<tool_call>` markers.
- `[abort N]` makes Dynamo's worker abort after N tokens. The other servers have a route for that.
"""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

STEP_SECONDS = 0.020
TOKEN_SECONDS = 0.0005
# Every step takes this many times as long, to stand for a slower release.
SLOWDOWN = float(os.environ.get("STANDIN_SLOWDOWN", "1"))
PROSE = " The river runs past the old mill and down to the sea, where the boats wait for the tide."


@cache
def tokenizer(model_folder: str) -> Tokenizer:
    return Tokenizer.from_file(f"{model_folder}/tokenizer.json")


@dataclass(frozen=True)
class Script:
    """One request's answer. Its tokens repeat until the server stops asking."""

    tokens: list[int]
    abort_at: int | None

    @classmethod
    def of(cls, model_folder: str, prompt_ids: list[int]) -> "Script":
        words = tokenizer(model_folder)
        prompt = words.decode(prompt_ids, skip_special_tokens=False)
        say = re.search(r"\[say\](.*?)\[/say\]", prompt, re.DOTALL)
        abort = re.search(r"\[abort (\d+)\]", prompt)
        text = f"{say[1]}<|im_end|>" if say else PROSE
        return cls(words.encode(text).ids, int(abort[1]) if abort else None)

    def token(self, position: int) -> int:
        return self.tokens[position % len(self.tokens)]


def slowdown() -> float:
    """A test can change it while the server runs, through a file in the server's home."""
    try:
        return float((Path.home() / "slowdown").read_text())
    except FileNotFoundError:
        return SLOWDOWN


def step_seconds(batch_tokens: int) -> float:
    return slowdown() * (STEP_SECONDS + batch_tokens * TOKEN_SECONDS)
