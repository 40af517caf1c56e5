"""The base class of actors."""

import inspect
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Literal

from actors._base.quick_dataclass import dataclass
from actors._values.references import ActorBase

_NO_LIFESPAN = nullcontext()
KEYED_CONCURRENCY = (
    "a keyed actor has no `concurrency`: all its keys run at once, and each runs one turn at a time. "
    "Mark a method @actors.readonly to let it run beside a turn"
)


@dataclass(frozen=True)
class ClassOptions:
    """The keywords of an actor's `class` statement. Stored notebook code holds these, so keep the names.

    A stored one is restored without its constructor, so a new field needs a plain default.
    """

    concurrency: int = 1
    mailbox: int = 1024
    grace: float = 5.0
    loop: str = "trio"
    stall_timeout: float | None = None
    keyed: bool = False

    def __post_init__(self) -> None:
        for name, value in ("concurrency", self.concurrency), ("mailbox", self.mailbox):
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}")
        if not isinstance(self.grace, int | float) or not self.grace >= 0:
            raise ValueError(f"grace must be a number of seconds, at least 0, not {self.grace!r}")
        seconds = self.stall_timeout
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ValueError(
                f"stall_timeout must be a number of seconds above 0, or math.inf, not {seconds!r}"
            )
        if self.loop not in ("trio", "asyncio"):
            raise ValueError(f"loop must be 'trio' or 'asyncio', not {self.loop!r}")
        if type(self.keyed) is not bool:
            raise ValueError(f"keyed must be True or False, not {self.keyed!r}")
        if self.keyed and self.concurrency != 1:
            raise ValueError(KEYED_CONCURRENCY)


class Actor(ActorBase):
    """The base class of actors. Each public async method can be called through the actor's ref.

        class Counter(actors.Actor, concurrency=1):
            total = 0

            async def add(self, amount: int) -> int:
                self.total += amount
                return self.total

    The class takes these options, which its subclasses inherit:

    - `concurrency`: how many calls run at once (1).
    - `mailbox`: how many more calls each sending process may queue before its senders wait (1024).
    - `grace`: how many seconds a stop may take before it turns into cancellation (5).
    - `loop`: where its constructor, methods and lifespan run: "trio" (the default) or "asyncio".
    - `stall_timeout`: how many seconds it may block its loop, or run on after a cancellation, before it
      counts as stalled. The default is the cluster's setting, and `math.inf` turns the check off.
    - `keyed`: if True, a deployment has one instance for each key, and stores its `state` (False).
    """

    __actor_options__: ClassVar[ClassOptions] = ClassOptions()

    def __init_subclass__(
        cls,
        *,
        concurrency: int | None = None,
        mailbox: int | None = None,
        grace: float | None = None,
        loop: Literal["trio", "asyncio"] | None = None,
        stall_timeout: float | None = None,
        keyed: bool | None = None,
        **others: Any,
    ) -> None:
        super().__init_subclass__(**others)
        if inspect.iscoroutinefunction(vars(cls).get("__init__")):
            raise TypeError(f"{cls.__name__}.__init__ cannot be async; move what it awaits to `lifespan`")
        given: dict[str, Any] = {"concurrency": concurrency, "mailbox": mailbox, "grace": grace, "loop": loop}
        given |= {"stall_timeout": stall_timeout, "keyed": keyed}
        changes = {name: value for name, value in given.items() if value is not None}
        cls.__actor_options__ = replace(cls.__actor_options__, **changes)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        """Override this to set up, to own tasks and children, and to clean up. Calls run during the `yield`.

        Write it as an async context manager:

            @contextlib.asynccontextmanager
            async def lifespan(self):
                async with open_database() as self.database:
                    yield
        """
        return _NO_LIFESPAN
