"""The embedding model as both contestants run it: the same calls as in examples/embed.py."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

MAX_BATCH, MAX_WAIT, REPLICAS = 32, 0.005, 2


class Model:
    def __init__(self):
        folder = Path(os.environ["BENCHMARK_MODEL"])
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(256), tokenizers.Padding()
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)

    def embed(self, sentences):
        encodings = self._tokenizer.encode_batch(sentences)
        ids = np.array([each.ids for each in encodings], dtype=np.int64)
        mask = np.array([each.attention_mask for each in encodings], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [tokens] = self._session.run(["last_hidden_state"], inputs)
        means = (tokens * mask[:, :, None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
        return [(mean / np.linalg.norm(mean)).tolist() for mean in means]
