"""The standard decorator is the oracle for ours."""

import copy
import dataclasses
import inspect
import itertools
import pprint
from dataclasses import field
from typing import ClassVar

import pytest

from actors.basics import dataclass

OPTIONS = ("frozen", "eq", "repr", "slots", "kw_only")


def define(decorator):
    @decorator
    class Many:
        kind: ClassVar[str] = "many"
        number: int
        hidden: str = field(default="a", repr=False)
        ignored: int = field(default=0, compare=False)
        items: list[int] = field(default_factory=list, hash=False)
        fixed: int = field(default=7, init=False)
        made: tuple = field(default_factory=tuple, init=False)
        last: "float" = field(default=1.0, kw_only=True)

        def __post_init__(self):
            if self.number < 0:
                raise ValueError("negative")

    @decorator
    class One:
        number: int

    @decorator
    class Own:
        number: int

        def __repr__(self):
            return "own"

        def __hash__(self):
            return 5

    return Many, One, Own


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error), str(error)


def behaviour(cls, options):
    class Plain(cls):
        pass

    @dataclasses.dataclass(frozen=options["frozen"])
    class Extended(cls):
        extra: int = 2

    Plain(number=1)  # The first use is through a subclass.
    one, same, other = cls(number=1), cls(number=1), cls(number=2)
    checks = [
        lambda: str(inspect.signature(cls)),
        lambda: (cls.__match_args__, repr(cls.__dataclass_params__), cls.__init__.__qualname__),
        lambda: (one == same, one == other, one == Plain(number=1), one != 1),
        lambda: hash(one) if options["eq"] else hash(one) == hash(one),
        lambda: (repr(one), pprint.pformat(one)) if options["repr"] else "0x" in repr(one),
        lambda: dataclasses.asdict(dataclasses.replace(copy.deepcopy(one), number=3)),
        lambda: dataclasses.asdict(cls(1, "b", 2, [3], last=4)),
        lambda: dataclasses.asdict(cls(number=-1)),
        lambda: dataclasses.asdict(Extended(number=1)),
        lambda: one.items is same.items,
        one.__getstate__,
        cls,
        lambda: setattr(one, "number", 4),
        lambda: delattr(same, "number"),
    ]
    if not options["slots"]:  # The standard `__setattr__` fails on these, before Python 3.13.
        checks += [lambda: setattr(other, "new", 4), lambda: setattr(Plain(number=1), "new", 4)]
    return [outcome(each) for each in checks]


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=len(OPTIONS))))
def test_a_class_behaves_as_with_the_standard_decorator(values):
    options = dict(zip(OPTIONS, values, strict=True))
    ours, standard = define(dataclass(**options)), define(dataclasses.dataclass(**options))
    for cls, expected in zip(ours, standard, strict=True):
        assert behaviour(cls, options) == behaviour(expected, options)
