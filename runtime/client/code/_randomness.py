"""Warning about a seeded random generator, of which each worker would have its own copy.

One process draws one sequence from it. Workers would each draw the same sequence, which silently spoils a
simulation or a sample, and no copy of the generator's state could put that right.
"""

import functools
import logging
from collections.abc import Iterable
from types import ModuleType

from runtime.client.code._globals import Reach, Watched
from runtime.client.code._outline import Call, outline_of

_GENERATORS = {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState"), ("torch", "Generator")}
_SEEDERS = frozenset({"seed", "manual_seed"})
_MAKERS = frozenset({"Random", "default_rng", "RandomState"})
_DRAWS = frozenset({"random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like"})


def warn_of_copied_generators(reach: Reach, watched: list[Watched]) -> None:
    if reach.names & (_SEEDERS | _MAKERS):
        return  # The work seeds for itself.
    sent = {(each.owner, each.name) for each in watched}
    uses_a_library = False
    for owner, name in reach.slots:
        value = vars(owner).get(name)
        if (type(value).__module__.partition(".")[0], type(value).__name__) in _GENERATORS:
            on_import = outline_of(owner).calls_on_import if isinstance(owner, ModuleType) else []
            if (owner, name) in sent or _seeding(on_import, _SEEDERS | _MAKERS):
                _warn_once(f"the global generator {name}")
        elif type(value) is ModuleType and value.__name__.partition(".")[0] in ("random", "numpy", "torch"):
            uses_a_library = True
    for module in reach.modules() if uses_a_library and reach.names & _DRAWS else ():
        outline = outline_of(module)
        calls = [*outline.calls_on_import, *(each for calls in outline.calls.values() for each in calls)]
        if (call := _seeding(calls, _SEEDERS)) is not None:
            _warn_once(f"the generator that {'.'.join(call.callee)} seeds")


def _seeding(calls: Iterable[Call], names: frozenset[str]) -> Call | None:
    return next((each for each in calls if each.callee[-1] in names and each.arguments), None)


@functools.cache
def _warn_once(generator: str) -> None:
    logging.getLogger("runtime").warning(
        "Your workers draw from %s, but each has its own copy. They will repeat one another's numbers, or "
        "ignore the seed. Pass a seed with each call, and make a generator from it there.",
        generator,
    )
