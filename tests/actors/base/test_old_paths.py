"""Stored data finds our classes after their files have moved, and new data names them by public paths."""

import importlib
import inspect
import pickle
import typing

import pytest

import actors
import actors.sync
import actors.testing
from actors._base.old_paths import _OLD_PATHS
from actors.wire import current_path, find_class, interface_of


@pytest.mark.parametrize("old", _OLD_PATHS)
def test_every_row_leads_to_something_that_exists(old):
    module, _, name = current_path(old if ":" in old else f"{old}:__name__").partition(":")
    assert hasattr(importlib.import_module(module), name)


def test_classes_and_their_members_are_found_by_their_old_paths():
    assert find_class("actors._errors:ActorDied") is actors.ActorDied
    assert find_class("actors.wire._limits:Limits") is actors.testing.Limits
    assert current_path("actors._causes:Crashed.from_error") == "actors:Crashed.from_error"
    assert current_path("shop.models:Order") == "shop.models:Order"


@pytest.mark.parametrize("package", [actors, actors.testing])
def test_public_definitions_have_their_public_module(package):
    values = [getattr(package, name) for name in package.__all__ if name != "Limits"]
    definitions = [each for each in values if inspect.isclass(each) or inspect.isfunction(each)]
    assert {each.__module__ for each in definitions} == {package.__name__}
    for each in definitions:
        assert pickle.loads(pickle.dumps(each)) is each
        typing.get_type_hints(each)  # raises if an annotation needs the private module


def test_a_pickle_does_not_carry_the_cached_codecs_of_a_class():
    class Summer(actors.Actor):
        def __init__(self, numbers: list[int]): ...

    interface = interface_of(Summer)
    interface.constructor.encode_arguments(([1],), {}, None)
    assert pickle.loads(pickle.dumps(interface)) is None


@pytest.mark.parametrize("name", actors.sync.__all__)
def test_synchronous_functions_are_pickled_by_name(name):
    """Otherwise a notebook's stored code would hold a copy of the function, and of our private names."""
    definition = getattr(actors.sync, name)
    assert pickle.loads(pickle.dumps(definition)) is definition
