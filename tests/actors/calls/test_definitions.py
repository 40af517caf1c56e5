"""Mistakes in an actor's class are reported when it is defined."""

import functools

import pytest

import actors


async def coroutine(self, item):
    return item


def plain(self):
    pass


def generator(self, item):
    yield item


@pytest.mark.parametrize(
    ("decorator", "function", "message"),
    [
        (actors.blocking, coroutine, "plain def"),
        (actors.stream, coroutine, "no `yield`"),
        (actors.batched(), generator, "cannot be batched"),
        (actors.batched(), plain, "one list"),
        (actors.idempotent, staticmethod(plain), "expected a method"),
    ],
)
def test_decorator_on_the_wrong_kind_of_method(decorator, function, message):
    with pytest.raises(TypeError, match=message):
        decorator(function)


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"mailbox": 1.5}, {"grace": -1}, {"loop": "other"}])
def test_bad_class_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        type("Bad", (actors.Actor,), {}, **options)


def test_subclasses_inherit_options():
    class Base(actors.Actor, concurrency=4, grace=1):
        pass

    class Derived(Base, grace=2):
        pass

    options = actors.wire.interface_of(Derived).options
    assert (options.concurrency, options.grace, options.mailbox) == (4, 2, 1024)


def doubled(method):
    @functools.wraps(method)
    async def wrapper(self, *args):
        return 2 * await method(self, *args)

    return wrapper


async def test_other_decorators_are_never_skipped(supervisor):
    class Wrapped(actors.Actor):
        @doubled
        @actors.idempotent
        async def one(self) -> int:
            return 1

    class WrappedTooLate(actors.Actor):
        @doubled
        @actors.blocking
        def one(self) -> int:
            return 1

    assert await (await supervisor.spawn(Wrapped)).one() == 2
    with pytest.raises(TypeError, match="put other decorators below"):
        await supervisor.spawn(WrappedTooLate)


async def test_annotation_that_cannot_be_evaluated_is_not_checked(supervisor):
    class Loose(actors.Actor):
        async def echo(self, value: "functools.only_in_the_stubs") -> "OnlyForTypeCheckers":  # noqa: F821
            return value

    assert await (await supervisor.spawn(Loose)).echo(1) == 1
