"""Stream tokens from a small language model, through a handle and as server-sent events.

python examples/generate.py ["A question"]
runtime serve examples/generate.py:Writer --route /chat
"""

import json
import sys
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeAlias

import trio

import actors
import runtime

try:
    import huggingface_hub
    import numpy as np
    import safetensors
    import tokenizers
except ImportError as error:
    advice = f"{error}. This example needs the generate extra: pip install '.[generate]'"
    raise (SystemExit if __name__ == "__main__" else ImportError)(advice) from None

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = "config.json", "model.safetensors", "tokenizer.json"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
MAX_CONTEXT = 1024

Array: TypeAlias = Any
Memory: TypeAlias = dict[int, tuple[Array, Array]]
"""Each layer's keys and values for the tokens so far."""


def fetch(file: str) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(MODEL, file)
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(MODEL, file))


class Llama:
    """The model's forward pass in NumPy, which spares this example a deep-learning framework."""

    def __init__(self, config: Path, weights: Path) -> None:
        self.config = json.loads(config.read_bytes())
        self._weights = {}
        for name, tensor in safetensors.deserialize(weights.read_bytes()):  # type: ignore[no-untyped-call]
            # NumPy has no bfloat16, which is the upper half of a float32.
            bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
            short_name = name.removeprefix("model.").removesuffix(".weight")
            self._weights[short_name] = bits.view(np.float32).reshape(tensor["shape"])

    def next_token(self, new_tokens: list[int], memory: Memory) -> int:
        x = self._weights["embed_tokens"][new_tokens]
        for layer in range(self.config["num_hidden_layers"]):
            x = x + self._attend(self._norm(x, f"layers.{layer}.input_layernorm"), layer, memory)
            x = x + self._think(self._norm(x, f"layers.{layer}.post_attention_layernorm"), layer)
        return int(np.argmax(self._weights["embed_tokens"] @ self._norm(x[-1], "norm")))

    def _norm(self, x: Array, name: str) -> Array:
        return (
            self._weights[name] * x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        )

    def _think(self, x: Array, layer: int) -> Array:
        gate, up, down = (self._weights[f"layers.{layer}.mlp.{each}_proj"] for each in ("gate", "up", "down"))
        half = x @ gate.T / 2
        return (half * (1 + np.tanh(half)) * (x @ up.T)) @ down.T  # SiLU, in a form that cannot overflow

    def _attend(self, x: Array, layer: int, memory: Memory) -> Array:
        *inward, outward = (self._weights[f"layers.{layer}.self_attn.{each}_proj"] for each in "qkvo")
        groups, width = self.config["num_key_value_heads"], x.shape[1] // self.config["num_attention_heads"]
        # The axes are: group of heads that share keys, head in the group, token, feature.
        q, k, v = ((x @ each.T).reshape(len(x), groups, -1, width).transpose(1, 2, 0, 3) for each in inward)
        old_k, old_v = memory.get(layer, (k[:, :, :0], v[:, :, :0]))
        positions = old_k.shape[2] + np.arange(len(x))
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        k, v = memory[layer] = np.concatenate([old_k, k], 2), np.concatenate([old_v, v], 2)
        scores = q @ k.swapaxes(2, 3) / width**0.5
        scores[:, :, np.arange(k.shape[2]) > positions[:, None]] = -np.inf
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        return mixed.transpose(2, 0, 1, 3).reshape(x.shape) @ outward.T

    def _rotate(self, x: Array, positions: Array) -> Array:
        left, right = np.split(x, 2, -1)
        speeds = self.config["rope_theta"] ** -np.linspace(0, 1, left.shape[-1], endpoint=False)
        angles = np.outer(positions, speeds).astype(np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([left * cos - right * sin, right * cos + left * sin], -1)


class Writer(actors.Actor):
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._load()
        yield

    @actors.blocking
    def _load(self) -> None:
        config, weights, vocabulary = map(fetch, MODEL_FILES)
        self._model = Llama(config, weights)
        self._tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()

    @runtime.endpoint
    @actors.blocking
    @actors.stream
    def answer(self, question: str, max_tokens: int = 24) -> Iterator[str]:
        """Streams take turns token by token, and one whose reader leaves is stopped."""
        tokens = self._tokenizer.encode(CHAT.format(question)).ids
        if len(tokens) + max_tokens > MAX_CONTEXT:
            raise ValueError(f"the question and max_tokens come to more than {MAX_CONTEXT} tokens")
        memory: Memory = {}
        decoder = self._tokenizer.decode_stream()
        for _ in range(max_tokens):
            tokens = [self._model.next_token(tokens, memory)]
            if tokens == [self._model.config["eos_token_id"]]:
                return
            if text := decoder.step(tokens):  # A token can be only part of a character.
                yield text


def print_events(url: str, question: str) -> None:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, json.dumps({"question": question}).encode(), timeout=60) as response:
        for line in response:
            if line.strip():
                print(" ", line.decode().strip(), flush=True)


async def main(question: str) -> None:
    async with runtime.open_cluster() as cluster:
        writer = await cluster.deploy(Writer, route="/chat")

        print(f"{question}\n\nThrough a handle:", end=" ")
        async with writer.answer(question) as pieces:
            async for piece in pieces:
                print(piece, end="", flush=True)

        print("\n\nAs server-sent events:")
        await trio.to_thread.run_sync(print_events, f"{cluster.http_url}/chat/answer", question)


if __name__ == "__main__":
    for name in MODEL_FILES:  # Once and in plain sight, rather than inside a starting replica.
        fetch(name)
    trio.run(main, " ".join(sys.argv[1:]) or "What is the capital of France?")
