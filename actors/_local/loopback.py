"""Calls within one process. They take the same path as any other call, but skip the link."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from actors._calls.outgoing import Outgoing
from actors._local.incoming import Incoming
from actors._transport.messages import ITEM, WireMessage

if TYPE_CHECKING:
    from actors._local.host import HostScope


class Loopback:
    def __init__(self, scope: "HostScope") -> None:
        self.outgoing = Outgoing(self, scope)
        self._incoming = Incoming(self, scope)

    def send(self, message: WireMessage, lane: Hashable | None) -> None:
        (self._incoming if message[0] < ITEM else self.outgoing).receive(message)

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        return False
