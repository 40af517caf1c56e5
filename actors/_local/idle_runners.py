"""The runners that wait for their actor's next request."""

from typing import TYPE_CHECKING

from trio.lowlevel import enable_ki_protection

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox
    from actors._local.runners import Runner

_MOST_ACTORS = 32
_MOST_FOR_AN_ACTOR = 8


class IdleRunners:
    """Only the actors that were called last keep any, since an idle actor should hold no task for calls."""

    def __init__(self) -> None:
        self._waiting: dict[Mailbox, list[Runner]] = {}

    def add(self, mailbox: "Mailbox", runner: "Runner") -> bool:
        if (runners := self._waiting.get(mailbox)) is None:
            if len(self._waiting) == _MOST_ACTORS:
                self.dismiss(next(iter(self._waiting)))
            self._waiting[mailbox] = [runner]
        elif len(runners) < _MOST_FOR_AN_ACTOR:
            runners.append(runner)
        else:
            return False
        return True

    def remove(self, mailbox: "Mailbox", runner: "Runner") -> None:
        self._waiting[mailbox].remove(runner)
        if not self._waiting[mailbox]:
            del self._waiting[mailbox]

    def wake_one(self, mailbox: "Mailbox") -> bool:
        if (runners := self._waiting.get(mailbox)) is None:
            return False
        runners.pop().wake()
        if not runners:
            del self._waiting[mailbox]
        return True

    @enable_ki_protection  # A runner that is neither listed nor woken could not be cancelled.
    def dismiss(self, mailbox: "Mailbox") -> None:
        for runner in self._waiting.pop(mailbox, ()):
            runner.is_dismissed = True
            runner.wake()
