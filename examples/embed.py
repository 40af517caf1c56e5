"""Serve a sentence-embedding model from two replicas, and kill one while requests keep flowing.

python examples/embed.py [--model NAME_OR_FOLDER] [--keep-serving]
runtime serve examples/embed.py:Embedder --replicas 2 --route /embed
"""

import argparse
import json
import os
import signal
import sys
import urllib.request
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

import actors
import runtime

try:
    import huggingface_hub
    import numpy as np
    import onnxruntime
    import tokenizers
except ImportError as error:
    advice = f"{error}. This example needs the embed extra: pip install '.[embed]'"
    raise (SystemExit if __name__ == "__main__" else ImportError)(advice) from None

MODEL = "Xenova/all-MiniLM-L6-v2"
MODEL_FILES = "onnx/model.onnx", "tokenizer.json"
MAX_TOKENS = 256
REPLICAS = 2

SENTENCE = "A man is playing a guitar on stage."
PARAPHRASE = "A musician performs with his guitar at a concert."
UNRELATED = "Interest rates were left unchanged this quarter."


def fetch(model: str, file: str) -> str:
    """A file of a model in a folder or on Hugging Face, whose lock lets only one process download it."""
    if Path(model).is_dir():
        return str(Path(model, file).resolve(strict=True))
    cached = huggingface_hub.try_to_load_from_cache(model, file)
    return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, file)


class Embedder(actors.Actor):
    def __init__(self, model: str = MODEL) -> None:
        self._model = model

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._load()
        yield

    @actors.blocking
    def _load(self) -> None:
        weights, vocabulary = (fetch(self._model, file) for file in MODEL_FILES)
        tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(MAX_TOKENS), tokenizers.Padding()
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        # By default every replica would spin a thread on every core.
        options.intra_op_num_threads = max(1, min(4, (os.cpu_count() or 1) // REPLICAS))
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])

    @runtime.endpoint  # POST <route>/embed, with one JSON string as the body
    @actors.idempotent  # so a request whose replica dies is run again on another
    @actors.blocking
    @actors.batched(max_size=32, max_wait=0.005)
    def embed(self, sentences: list[str]) -> list[list[float]]:
        """A vector of unit length for each sentence."""
        # JSON can carry half of a surrogate pair, on which the tokenizer would fail the whole batch.
        texts = [each.encode(errors="replace").decode() for each in sentences]
        encodings = self._tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings], dtype=np.int64)
        mask = np.array([each.attention_mask for each in encodings], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [tokens] = self._session.run(["last_hidden_state"], inputs)
        means = (tokens * mask[:, :, None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
        return [(mean / np.linalg.norm(mean)).tolist() for mean in means]


async def post(url: str, sentence: str) -> list[float]:
    def send() -> list[float]:
        request = urllib.request.Request(url, json.dumps(sentence).encode())
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=60) as response:
            return list(json.load(response))

    return await trio.to_thread.run_sync(send, abandon_on_cancel=True)


async def compare_sentences(url: str) -> bool:
    sentence, paraphrase, unrelated = [await post(url, each) for each in (SENTENCE, PARAPHRASE, UNRELATED)]
    near, far = float(np.dot(sentence, paraphrase)), float(np.dot(sentence, unrelated))
    print(f"\nSimilarity to {SENTENCE!r}, in {len(sentence)} dimensions:")
    print(f"  {near:5.2f}  {PARAPHRASE}\n  {far:5.2f}  {UNRELATED}")
    return near > far


async def replica_pids(cluster: runtime.Cluster) -> set[int]:
    [deployment] = (await cluster.status()).deployments
    return {each.pid for each in deployment.replicas if each.pid and each.state == "running"}


async def kill_a_replica_under_load(cluster: runtime.Cluster, url: str) -> bool:
    outcomes = Counter[str]()
    replacements: set[int] = set()
    finished = trio.Event()

    async def keep_asking() -> None:
        while not finished.is_set():
            try:
                await post(url, SENTENCE)
                outcomes["answered"] += 1
            except OSError as error:
                print(f"A request failed: {error}")
                outcomes["failed"] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(keep_asking)
        await trio.sleep(0.5)
        before = await replica_pids(cluster)
        print(f"\nKilling replica {min(before)} with SIGKILL, while 8 clients keep asking.")
        os.kill(min(before), signal.SIGKILL)
        killed_at = trio.current_time()
        with trio.move_on_after(60):
            while not (replacements := await replica_pids(cluster) - before):  # noqa: ASYNC110
                await trio.sleep(0.05)
            print(f"Replica {min(replacements)} replaced it after {trio.current_time() - killed_at:.1f} s.")
            await trio.sleep(0.5)
        finished.set()

    print(f"{outcomes['answered']} requests answered, {outcomes['failed']} failed.")
    return bool(replacements and outcomes["answered"] and not outcomes["failed"])


async def main(model: str, keep_serving: bool) -> None:
    async with runtime.open_cluster() as cluster:
        await cluster.deploy(Embedder, model, name="embed", replicas=REPLICAS, route="/embed")
        url = f"{cluster.http_url}/embed/embed"
        print(f"Serving {model} at {url} from replicas {sorted(await replica_pids(cluster))}.")
        makes_sense = await compare_sentences(url)
        carried_on = await kill_a_replica_under_load(cluster, url)
        if not (makes_sense and carried_on):
            sys.exit("FAILED: the paraphrase should be nearer, the replica replaced, and no request lost.")
        if keep_serving:
            print(f"""\nStill serving, until Ctrl-C. Try:\n  curl {url} -d '"Hello, world"'""", flush=True)
            await trio.sleep_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default=MODEL, help=f"a name, or a folder with {' and '.join(MODEL_FILES)}"
    )
    parser.add_argument("--keep-serving", action="store_true", help="stay up afterwards, until Ctrl-C")
    arguments = parser.parse_args()
    try:
        for name in MODEL_FILES:  # Once and in plain sight, rather than inside a starting replica.
            fetch(arguments.model, name)
    except Exception as problem:
        sys.exit(f"Cannot get the model {arguments.model}: {' '.join(str(problem).split())}")
    try:
        trio.run(main, arguments.model, arguments.keep_serving)
    except* KeyboardInterrupt:
        print("Stopped.")
