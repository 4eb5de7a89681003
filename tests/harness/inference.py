"""llama.cpp and Ollama, on one thread each, with the folder that models.py fills."""

import os
from pathlib import Path
from urllib.request import urlopen

from servers import PATIENCE, Servers

CHAT, EMBEDDING = "smollm2", "minilm"
CONTEXT = 2048


def models() -> Path:
    return Path(os.environ["TOKENTAP_TEST_MODELS"])


def start_llama(servers: Servers, model: str = CHAT, slots: int = 2, port: int = 0) -> str:
    """Returns its URL once it can answer. Its process is named after the model."""
    chat = f"--ctx-size {CONTEXT * slots} --parallel {slots} --cache-ram 0 --metrics"
    servers.start(
        model,
        *("env", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", "llama-server", "--threads", "1"),
        *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui"),
        *("--model", models() / f"{model}.gguf", "--alias", model),
        *(chat.split() if model == CHAT else ["--embeddings"]),
    )
    url = servers.url(model, "listening on")
    servers.wait_for("llama.cpp", lambda: urlopen(f"{url}/health", timeout=PATIENCE).read())
    return url


def start_ollama(servers: Servers, store: Path) -> str:
    process = servers.start(
        "ollama",
        *("env", f"HOME={servers.folder}", f"OLLAMA_MODELS={store}", "OLLAMA_HOST=127.0.0.1:0"),
        *("OLLAMA_NO_CLOUD=1", "OLLAMA_NOPRUNE=1", f"OLLAMA_CONTEXT_LENGTH={CONTEXT}"),
        *("ollama", "serve"),
    )
    # Killed outright, it would leave its model runners behind.
    servers.callback(process.wait, PATIENCE)
    servers.callback(process.terminate)
    url = servers.url("ollama", "Listening on")
    servers.wait_for("Ollama", lambda: urlopen(f"{url}/api/version", timeout=PATIENCE).read())
    return url
