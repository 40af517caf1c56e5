"""A language model of the Llama family in NumPy, which spares chat.py a deep-learning framework.

To run a model in another way, replace `Llama.step`.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors

Array: TypeAlias = Any


@dataclass(eq=False)
class Context:
    """What the model has read of one text."""

    length: int = 0
    layers: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    """Each layer's keys and values for those tokens."""


class Llama:
    def __init__(self, folder: Path) -> None:
        self.config = config = json.loads((folder / "config.json").read_bytes())
        extras = (config.get(name) for name in ("rope_scaling", "attention_bias", "mlp_bias"))
        if config.get("model_type") != "llama" or "rope_theta" not in config or any(extras):
            raise ValueError(f"{folder} is not a plain Llama model, such as SmolLM2 or TinyLlama")
        self._weights = {
            name.removeprefix("model.").removesuffix(".weight"): _to_float32(tensor)
            for file in folder.glob("*.safetensors")
            for name, tensor in safetensors.deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
        }
        self._output = self._weights.get("lm_head", self._weights["embed_tokens"])

    def step(self, batch: dict[Context, list[int]]) -> Array:
        """Add some tokens to each context, and return a row of scores for each one's next token.

        All the tokens go through the weights as one matrix, so a step reads the weights once for the whole
        batch. Only attention looks at each context by itself.
        """
        ends = np.cumsum([len(tokens) for tokens in batch.values()])
        x = self._weights["embed_tokens"][np.concatenate(list(batch.values()))]
        for layer in range(self.config["num_hidden_layers"]):
            *inward, outward = (self._weights[f"layers.{layer}.self_attn.{each}_proj"] for each in "qkvo")
            normed = self._norm(x, f"layers.{layer}.input_layernorm")
            q, k, v = (np.split(normed @ each.T, ends[:-1]) for each in inward)
            mixed = [self._attend(layer, *each) for each in zip(batch, q, k, v, strict=True)]
            x = x + np.concatenate(mixed) @ outward.T
            x = x + self._feed_forward(self._norm(x, f"layers.{layer}.post_attention_layernorm"), layer)
        for context, tokens in batch.items():
            context.length += len(tokens)
        return self._norm(x[ends - 1], "norm") @ self._output.T

    def _norm(self, x: Array, name: str) -> Array:
        mean_square = (x * x).mean(-1, keepdims=True)
        return self._weights[name] * x / np.sqrt(mean_square + self.config["rms_norm_eps"])

    def _feed_forward(self, x: Array, layer: int) -> Array:
        gate, up, down = (self._weights[f"layers.{layer}.mlp.{each}_proj"] for each in ("gate", "up", "down"))
        half = x @ gate.T / 2
        return (half * (1 + np.tanh(half)) * (x @ up.T)) @ down.T  # SiLU, in a form that cannot overflow

    def _attend(self, layer: int, context: Context, q: Array, k: Array, v: Array) -> Array:
        count, groups = len(q), self.config["num_key_value_heads"]
        width = k.shape[1] // groups
        # The axes are: group of heads that share keys, head in the group, token, feature.
        q, k, v = (each.reshape(count, groups, -1, width).transpose(1, 2, 0, 3) for each in (q, k, v))
        positions = context.length + np.arange(count)
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        old_k, old_v = context.layers.get(layer, (k[:, :, :0], v[:, :, :0]))
        k, v = context.layers[layer] = np.concatenate([old_k, k], 2), np.concatenate([old_v, v], 2)
        scores = q @ k.swapaxes(2, 3) / width**0.5
        scores[:, :, np.arange(k.shape[2]) > positions[:, None]] = -np.inf
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        return mixed.transpose(2, 0, 1, 3).reshape(count, -1)

    def _rotate(self, x: Array, positions: Array) -> Array:
        left, right = np.split(x, 2, -1)
        speeds = self.config["rope_theta"] ** -np.linspace(0, 1, left.shape[-1], endpoint=False)
        angles = np.outer(positions, speeds).astype(np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([left * cos - right * sin, right * cos + left * sin], -1)


def _to_float32(tensor: dict[str, Any]) -> Array:
    if tensor["dtype"] == "BF16":  # NumPy has no bfloat16, which is the upper half of a float32.
        values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
    return values.astype(np.float32, copy=False).reshape(tensor["shape"])
