"""One call for each API, by its makers' client. Each returns the server's own counts."""

import json
from typing import NamedTuple
from urllib.request import Request, urlopen

import anthropic
import ollama
import openai

from inference import CHAT, EMBEDDING
from servers import PATIENCE

PROMPT = "Once upon a time"
QUESTION = [{"role": "user", "content": "Tell me a story."}]
TEXTS = ["hello world", "a second, longer text to embed"]
LIMIT = 6
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


class Counts(NamedTuple):
    input: int
    output: int

    @classmethod
    def of(cls, usage):
        return cls(usage.prompt_tokens, usage.completion_tokens)

    @classmethod
    def logged(cls, record):
        return cls(record["input_tokens"], record["output_tokens"])


def openai_at(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=PATIENCE)


def ask(url, slo="default", **fields):
    """A chat request of the class that has this name."""
    request = {"model": CHAT, "messages": QUESTION, "max_tokens": LIMIT, "temperature": 0} | fields
    return openai_at(url).chat.completions.create(**request, extra_headers={"x-class": slo})


def last(events):
    return list(events)[-1]


def chat(url, stream):
    return Counts.of((last(ask(url, **USAGE)) if stream else ask(url)).usage)


def completions(url, stream):
    answer = openai_at(url).completions.create(
        model=CHAT, prompt=PROMPT, max_tokens=LIMIT, temperature=0, **(USAGE if stream else {})
    )
    return Counts.of((last(answer) if stream else answer).usage)


def responses(url, stream):
    answer = openai_at(url).responses.create(
        model=CHAT, input=PROMPT, max_output_tokens=LIMIT, temperature=0, stream=stream
    )
    usage = (last(answer).response if stream else answer).usage
    return Counts(usage.input_tokens, usage.output_tokens)


def messages(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE)
    request = {
        "model": CHAT,
        "messages": QUESTION,
        "max_tokens": LIMIT,
        "extra_body": {"temperature": 0},
    }
    if stream:
        with client.messages.stream(**request) as events:
            usage = events.get_final_message().usage
    else:
        usage = client.messages.create(**request).usage
    return Counts(usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens)


def embeddings(url, _stream):
    usage = openai_at(url).embeddings.create(model=EMBEDDING, input=TEXTS).usage
    return Counts(usage.prompt_tokens, 0)


def llama_completion(url, stream):
    """llama.cpp's own API has no client."""
    request = {"prompt": PROMPT, "n_predict": LIMIT, "temperature": 0, "stream": stream}
    with urlopen(
        Request(f"{url}/completion", json.dumps(request).encode()), None, PATIENCE
    ) as body:
        answer = json.loads(body.read().strip().splitlines()[-1].removeprefix(b"data: "))
    return Counts(answer["tokens_evaluated"], answer["tokens_predicted"])


def ollama_chat(url, stream):
    return ollama_counts(ollama.Client(url, timeout=PATIENCE).chat, stream, messages=QUESTION)


def ollama_generate(url, stream):
    return ollama_counts(ollama.Client(url, timeout=PATIENCE).generate, stream, prompt=PROMPT)


def ollama_counts(call, stream, **fields):
    answer = call(CHAT, stream=stream, options={"num_predict": LIMIT, "temperature": 0}, **fields)
    answer = last(answer) if stream else answer
    return Counts(answer.prompt_eval_count, answer.eval_count)


def ollama_embed(url, _stream):
    return Counts(ollama.Client(url, timeout=PATIENCE).embed(EMBEDDING, TEXTS).prompt_eval_count, 0)
