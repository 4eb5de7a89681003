"""With a tokenizer and no usage, the tap's counts equal those that the servers kept back."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

import pytest

from clients import USAGE, Counts, ask
from inference import CHAT, models
from servers import PATIENCE
from tokentap import Tap


def parrot(answer):
    """A model this small writes Korean only by repeating it, and then on any CPU alike."""
    question = {"role": "user", "content": "Say hi"}
    return [question, {"role": "assistant", "content": answer}] * 3 + [question], answer


CONVERSATIONS = {
    "English": (
        [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}],
        "Paris",
    ),
    "Korean": parrot("안녕하세요 세계"),
    "emoji": parrot("Hello 😀🎉🚀"),
    "code": parrot('def hi(name):\n    return f"hi {name}!" * 12'),
    "several turns": (
        [
            {"role": "system", "content": "Answer in one sentence."},
            {"role": "user", "content": "What is the capital of France?"},
            {"role": "assistant", "content": "The capital of France is Paris."},
            {"role": "user", "content": "What is the capital of Italy?"},
        ],
        "Rome",
    ),
}


class Withholder(ThreadingHTTPServer):
    """Stands between the tap and a server, asks for usage, and keeps it to itself.

    A second request for the truth might get another answer, and llama.cpp sends counts unasked.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.counts = upstream, None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"]))) | USAGE
        request = Request(self.server.upstream + self.path, json.dumps(body).encode())
        request.add_header("content-type", "application/json")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        with urlopen(request, timeout=PATIENCE) as lines:
            for line in lines:
                self.wfile.write(self.withhold(line) if line.startswith(b"data: {") else line)

    def withhold(self, line):
        event = json.loads(line.removeprefix(b"data: "))
        event.pop("timings", None)
        if usage := event.pop("usage", None):
            self.server.counts = Counts(usage["prompt_tokens"], usage["completion_tokens"])
        return f"data: {json.dumps(event, ensure_ascii=False)}\n".encode()


@pytest.fixture(scope="module", params=["llama", "ollama"])
def line(request, shared):
    with Withholder(request.getfixturevalue(request.param)) as relay:
        url = f"http://127.0.0.1:{relay.server_port}"
        yield Tap(shared, url, f"--tokenizer={models() / CHAT}", name=f"{request.param}-tap"), relay
        relay.shutdown()


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_tokenizer_counts_as_the_server_does(line, name):
    (tap, relay), (messages, expected) = line, CONVERSATIONS[name]
    earlier = len(tap.records())
    chunks = ask(tap.url, messages=messages, max_tokens=40, stream=True)
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    record = tap.records(earlier + 1)[-1]

    assert expected in text
    assert (record["input_tokens_source"], record["output_tokens_source"]) == ("tokenizer",) * 2
    assert Counts.logged(record) == relay.counts
