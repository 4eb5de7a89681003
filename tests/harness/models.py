"""Fills a folder with a chat model and an embedding model: `models.py FOLDER`.

It ends up with NAME.gguf for llama.cpp, ollama/ for Ollama, and NAME/ with the tokenizer. Ollama
converts the makers' own weights, so that nothing else has to be trusted or installed.
"""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from ollama import Client

from inference import CHAT, EMBEDDING, start_ollama
from servers import Servers

SOURCES = {
    CHAT: ("HuggingFaceTB/SmolLM2-135M-Instruct", ["generation_config.json"]),
    EMBEDDING: (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["modules.json", "1_Pooling/config.json"],
    ),
}
WEIGHTS = "model.safetensors"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]

# SmolLM2's chat template in Ollama's syntax, so that both servers see the same prompt.
TEMPLATE = (
    '{{- range $i, $m := .Messages }}{{ if and (eq $i 0) (ne .Role "system") }}<|im_start|>system\n'
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{{ end }}"
    "<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    with Servers(folder) as servers:
        ollama = Client(start_ollama(servers, folder / "ollama"))

        def create(model: str, files: dict[str, Path], template: str | None = None) -> Path:
            """Returns the path of the model's GGUF file."""
            blobs = {name: ollama.create_blob(path) for name, path in files.items()}
            ollama.create(model, files=blobs, template=template, parameters={"num_thread": 1})
            lines = (ollama.show(model).modelfile or "").splitlines()
            return next(Path(line[5:]) for line in lines if line.startswith("FROM "))

        (folder / f"{EMBEDDING}.gguf").hardlink_to(create(EMBEDDING, download(EMBEDDING, folder)))
        quantized = folder / f"{CHAT}.gguf"
        quantize(create(CHAT, download(CHAT, folder)), quantized)
        create(CHAT, {quantized.name: quantized}, TEMPLATE)
    for model in SOURCES:
        (folder / model / WEIGHTS).unlink()


def download(model: str, folder: Path) -> dict[str, Path]:
    repository, extras = SOURCES[model]
    return {
        name: Path(hf_hub_download(repository, name, local_dir=folder / model))
        for name in [WEIGHTS, *FILES, *extras]
    }


def quantize(source: Path, target: Path) -> None:
    """Q8_0 is several times faster than BF16 on a CPU."""
    # The conversion misses the pre-tokenizer, and would split text unlike tokenizer.json.
    fix = "--override-kv", "tokenizer.ggml.pre=str:smollm"
    command: list[str | Path] = ["llama-quantize", *fix, source, target, "Q8_0"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
