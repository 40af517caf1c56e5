"""Equal values have equal digests, whatever their bytes."""

import inspect
import itertools
import pickle
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy
import pandas
import pydantic
import pytest

import actors
from actors.testing import open_network
from actors.wire import SignatureCodec, ValueCodec, digest_of_arguments, digest_of_pickle, digest_of_value

# These numbers have one slot in a small set, so their order is that of their insertion.
ONE_WAY, OTHER_WAY = [0, 8, 16], [16, 8, 0]


@dataclass(frozen=True)
class Rule:
    numbers: frozenset[int]


class Options(pydantic.BaseModel):
    numbers: set[int]


def by_codec(value):
    return digest_of_value(ValueCodec(Any).encode(value))


def by_pickle(value):
    return digest_of_pickle(cloudpickle.dumps(value))


@pytest.mark.parametrize("digest", [by_codec, by_pickle])
@pytest.mark.parametrize(
    "make",
    [
        set,
        frozenset,
        dict.fromkeys,
        lambda numbers: dict.fromkeys(map(str, numbers)),
        lambda numbers: [{"key": (frozenset({frozenset(numbers)}),)}],
        lambda numbers: {Rule(frozenset(numbers))},
        lambda numbers: [Rule(frozenset(numbers))] * 100,
        lambda numbers: Options(numbers=set(numbers)),
    ],
)
def test_the_order_of_sets_and_dicts_does_not_count(digest, make):
    one, other = make(ONE_WAY), make(OTHER_WAY)
    assert pickle.dumps(one) != pickle.dumps(other)
    assert digest(one) == digest(other) != digest(make([0, 8]))


@pytest.mark.parametrize("digest", [by_codec, by_pickle])
def test_different_values_differ(digest):
    values = [
        *(1, 1.0, True, "1", b"1", None, 2**70, [], (), {}, set(), frozenset(), [[]], [1, 2], [2, 1], (1, 2)),
        *({1, 2}, {1: 2}, {2: 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, Counter(a=1), Rule(frozenset())),
        *(defaultdict(list), defaultdict(set), OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
        *(numpy.zeros(3), numpy.ones(3), numpy.zeros((3, 1))),
        *(pandas.DataFrame({"a": [1], "b": [2]}), pandas.DataFrame({"b": [2], "a": [1]})),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_an_argument_is_the_same_by_position_and_by_keyword():
    signature = inspect.signature(lambda a, b, *rest, **more: None)

    def digest(*args, **kwargs):
        return digest_of_arguments(
            SignatureCodec("f", signature).encode_arguments(args, kwargs, None), signature
        )

    assert digest(1, 2, x=3, y=4) == digest(y=4, b=2, x=3, a=1)
    assert len({digest(1, 2), digest(2, 1), digest(1, 2, 3), digest(1, 2, x=3)}) == 4


CELL = """
import enum
LIMIT = {limit}
class Colour(enum.Enum):
    RED = {red}
class Model:
    def ask(self):
        return LIMIT + {offset}, Colour.RED, Model
value = Model()
"""


def test_a_cell_that_is_run_again_is_the_same_unless_its_code_or_globals_differ():
    names = itertools.count()

    def run(limit=1, red=1, offset=1):
        namespace = {"__name__": "__main__"}
        source = CELL.format(limit=limit, red=red, offset=offset)
        exec(compile(source, f"<cell {next(names)}>", "exec"), namespace)
        return by_pickle(namespace["value"])

    assert run() == run()
    assert len({run(), run(limit=2), run(red=2), run(offset=2)}) == 4


class Idle(actors.Actor):
    async def ping(self) -> None: ...


async def test_a_ref_counts_as_its_actor(supervisor):
    async with open_network() as network:
        one, other = [await supervisor.spawn(Idle) for _ in range(2)]
        digests = [
            digest_of_value(ValueCodec(Any).encode(each, network.endpoint)) for each in (one, one, other)
        ]
    assert digests[0] == digests[1] != digests[2]
