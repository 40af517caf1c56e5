"""Annotations that name what is defined later, or only for type checkers, in a script and in a notebook.

Python 3.14 allows them as they are. Earlier versions run the same program with the `__future__` import.
"""

import subprocess
import sys

import pytest

PROGRAM = """
import copy, json, urllib.request
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

import attrs, pydantic

import actors, runtime

if TYPE_CHECKING:
    import fractions
    from decimal import Decimal


class Garden(actors.Actor):
    neighbour: Garden | None = None

    def __init__(self, first: Tree, price: Decimal | None = None):
        self.first = first

    @runtime.endpoint
    async def describe(self, tree: Tree, label: Label, pot: Pot, spot: Spot, tag: Tag) -> list[str]:
        values = tree.branches[0], label["tree"], pot.inner, spot.tree, tag.parent
        return [type(each).__name__ for each in values]

    async def grow(self, tree: Tree, share: fractions.Fraction | None = None) -> Tree:
        return Tree(tree.height + 1, [self.first])

    async def itself(self) -> Garden:
        return actors.current(self)

    @actors.batched()
    async def heights(self, trees: list[Tree]) -> list[int]:
        return [each.height for each in trees]

    @actors.stream
    @actors.blocking
    def branches(self, tree: Tree, price: Decimal | None = None) -> AsyncIterator[Tree]:
        yield from tree.branches


def height_of(tree: Tree, price: Decimal | None = None) -> int:
    return tree.height


class Labelled(TypedDict):
    tree: Tree
    price: NotRequired[Decimal]


class Label(Labelled):
    text: NotRequired[str]


class Spot(NamedTuple):
    tree: Tree
    price: Decimal | None = None


@attrs.define
class Pot:
    inner: Pot | None = None
    price: Decimal | None = None


class Tag(pydantic.BaseModel):
    parent: Tag | None = None


@dataclass
class Tree:
    height: int
    branches: list[Tree]
    price: Decimal | None = None


class Seed:
    def sow(self, price: Decimal | None = None) -> Tree:
        return Tree(0, [])


def is_refused(function, *args):
    try:
        function(*args)
    except actors.EncodingError:
        return True
    return False


if __name__ == "__main__":
    leaf = Tree(1, [])
    actors.allow_pickle(Seed)
    with runtime.sync.connect() as cluster:
        garden = cluster.deploy(Garden, leaf, name="NAME", route="/NAME")
        try:
            assert cluster.run(height_of, leaf) == garden.heights(leaf) == 1
            assert garden.itself().grow(leaf) == Tree(2, [leaf])
            assert cluster.run(copy.copy, Seed()).sow() == Tree(0, [])
            with garden.branches(Tree(2, [leaf])) as branches:
                assert list(branches) == [leaf]
            assert is_refused(garden.grow, "a tree") and is_refused(cluster.run, height_of, Tree(1, [2]))
            tree = {"height": 2, "branches": [{"height": 1, "branches": []}]}
            body = dict(tree=tree, label={"tree": tree}, pot={"inner": {}}, spot=[tree], tag={"parent": {}})
            without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with without_proxy.open(f"{cluster.http_url}/NAME/describe", json.dumps(body).encode()) as reply:
                print(*json.load(reply))
        finally:
            cluster.undeploy("NAME")
"""


@pytest.mark.parametrize("form", ["script", "notebook"])
def test_names_that_are_not_defined_yet(shared_cluster, tmp_path, monkeypatch, no_leaks, form):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    source = "from __future__ import annotations" * (sys.version_info < (3, 14)) + PROGRAM.replace(
        "NAME", form
    )
    (tmp_path / "app.py").write_text(source)
    command = [sys.executable, *(["app.py"] if form == "script" else ["-c", source])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.stdout == "Tree Tree Pot Tree Tag\n", done.stderr
