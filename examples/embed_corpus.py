"""Embed a corpus with `cluster.map` over a pool, on a cluster that grows for it.

python examples/embed_corpus.py [--corpus FILE] [--query TEXT] [--model NAME_OR_FOLDER]

The corpus has a passage on each line. By default it is the standard library's docstrings.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import numpy as np
import trio
from embed import MODEL, MODEL_FILES, Embedder, fetch
from tqdm import tqdm

import runtime

CONFIG = Path(__file__).with_name("cluster.toml")


def docstrings(limit: int) -> list[str]:
    found: dict[str, None] = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found[f"{file.stem}.{node.name}: {text.splitlines()[0]}"] = None
        if len(found) >= limit:
            break
    return list(found)[:limit]


async def main(passages: list[str], query: str, model: str) -> None:
    # The head's own node offers no CPU, so every replica needs a node that the autoscaler launches.
    async with (
        runtime.open_cluster(cpus=0, config=CONFIG) as cluster,
        cluster.open_pool(
            Embedder, model, replicas=runtime.Autoscale(1, 3, target=64), resources={"CPU": 1}
        ) as pool,
    ):
        vectors = []
        with tqdm(total=len(passages), unit=" passages") as progress:
            async with cluster.map(pool.embed, passages) as results:
                async for vector in results:
                    vectors.append(vector)
                    progress.update()
        scores = np.array(vectors) @ await pool.embed(query)
        nodes = [node for node in (await cluster.status()).nodes if node.resources.get("CPU")]

    print(f"Embedded {len(vectors)} passages on {len(nodes)} launched nodes. Nearest to {query!r}:")
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {passages[index]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus", type=argparse.FileType(encoding="utf-8-sig", errors="replace"))
    parser.add_argument("--query", default="is this a leap year?")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    lines = [line.strip() for line in arguments.corpus or docstrings(2000) if line.strip()]
    if not lines:
        parser.error("the corpus is empty")
    for name in MODEL_FILES:
        fetch(arguments.model, name)
    trio.run(main, lines, arguments.query, arguments.model)
