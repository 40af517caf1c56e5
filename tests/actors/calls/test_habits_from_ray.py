import pytest

import actors


async def test_remote_and_options_are_explained(probe):
    for name in "remote", "options":
        with pytest.raises(actors.UnknownMethod, match="call a method by its name"):
            getattr(probe, name)
    with pytest.raises(AttributeError, match=r"call ref.note\(...\) itself"):
        probe.note.remote(1)


def test_an_async_constructor_is_refused():
    with pytest.raises(TypeError, match="lifespan"):

        class Eager(actors.Actor):
            async def __init__(self):
                pass
