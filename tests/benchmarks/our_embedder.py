"""Apart, so that only the rows that need the model's libraries pay for importing them."""

import actors
import runtime
from tests.benchmarks.model import MAX_BATCH, MAX_WAIT, Model


class Embedder(actors.Actor):
    def __init__(self) -> None:
        self._model = Model()

    @runtime.endpoint
    @actors.blocking
    @actors.batched(max_size=MAX_BATCH, max_wait=MAX_WAIT)
    def embed(self, sentences: list[str]) -> list[list[float]]:
        return self._model.embed(sentences)
