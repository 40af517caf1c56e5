"""A replica as one router sees it, and a group of them that requests choose among."""

import math
import random as randomness
from typing import TYPE_CHECKING

import trio

from actors import RemoteError, wire
from runtime.client.serving._choice import Chooser, has_room, owner_of, place_of
from runtime.client.serving._model_choice import ModelChooser, ModelsView
from runtime.client.serving._shards import shard_owners
from runtime.model.keyed._keys import shard_of
from runtime.model.serving._spec import Member, Table

if TYPE_CHECKING:
    from runtime.client.serving._routing import Routing

_KEYS_REMEMBERED = 4096
_LONGEST_KEY_REMEMBERED = 256


class RoutedReplica:
    def __init__(self, endpoint: wire.Endpoint, member: Member, routing: "Routing") -> None:
        self.id = member.id
        self.member = member
        self.place = place_of(member)
        self.max_ongoing = member.max_ongoing
        self.near = member.location.node == endpoint.address.node
        self.channel = endpoint.open_channel(member.id, member.label, member.location)
        self.last_attempts = endpoint.open_channel(member.id, member.label, member.location)
        """Carries final retries one at a time, so a request that kills the replica cannot fail another."""
        self.channel.version = self.last_attempts.version = member.version
        self.channel.on_end = self.last_attempts.on_end = self._note_reply
        self.channel.on_give_up = routing.dispatch
        self.answering: bool | None = None
        """None until the first probe is answered, and False while a probe is overdue."""
        self.replies = 0
        self.promised = 0
        """How many places were given to requests that have been woken but not yet sent."""
        self.last_attempt_promised = False
        self.retired = False
        self.models = ModelsView()
        self._pace = wire.AnswerPace() if member.elastic else None
        self._routing = routing

    def load(self) -> float:
        channel = self.channel
        ours = channel.busy + channel.waiting + self.promised
        return ours + channel.load if channel.outgoing.connected else math.inf

    def has_free_turn(self) -> bool:
        table = self._routing.table
        return table is not None and self.load() < min(table.at_once, self.max_ongoing)

    def keeps_up_with(self, count: float) -> bool:
        if self._pace is None or not self._pace.covers(count, trio.current_time()):
            return False
        if count > self._routing.most_held:
            self._routing.most_held = int(count)
        return True

    def _note_reply(self, sent: wire.OutgoingCall) -> None:
        self.replies += 1
        if self._pace is not None and sent.wanted:
            if sent.error is None or isinstance(sent.error, RemoteError):
                self._pace.note_answer(trio.current_time())
            else:
                self._pace.forget()
        if self._routing.queue:
            self._routing.refill(self)
            if self.channel.load and not self.channel.busy:
                self._routing.changes.notify()
        if self.models.capacity and self.has_free_turn():
            self.models.note_free(trio.current_time())


class Group:
    """The replicas that a request may go to: all of them, or one side of a canary's split.

    A new one is made whenever the replicas change.
    """

    def __init__(self, replicas: list[RoutedReplica], at_once: int, random: randomness.Random) -> None:
        self.replicas = replicas
        """A new replica owns its keys even before its first probe is answered, or they would move twice."""
        self.places = {each.place for each in replicas}
        answering = [each for each in replicas if each.answering]
        self.chooser = Chooser(answering, at_once, random)
        self.model_chooser: ModelChooser[RoutedReplica] | None = None
        """It is set if the replicas are multiplexed."""
        if answering and answering[-1].models.capacity:
            newest = [each for each in answering if each.member.version == answering[-1].member.version]
            self.model_chooser = ModelChooser(answering, newest, len(answering) == len(replicas))
        self._known_owners: wire.BoundedDict[str, RoutedReplica] = wire.BoundedDict(_KEYS_REMEMBERED)

    def choose_for(self, key: str) -> RoutedReplica | None:
        """Return the replica for a request with this key, or None if the request has to wait."""
        if self.model_chooser is not None:
            return self.model_chooser.choose(key, trio.current_time())
        owner = self.owner_of(key)
        return owner if owner is not None and has_room(owner) else None

    def has_version_of(self, replica: RoutedReplica) -> bool:
        return bool(self.replicas) and self.replicas[0].member.version == replica.member.version

    def owner_of(self, key: str) -> RoutedReplica | None:
        """Return the key's replica. The answer is cached, because it costs one hash for each replica."""
        owner = self._known_owners.get(key)
        # Until a replica has answered, nobody knows whether keys are sticky or name models.
        if owner is None and self.chooser.replicas:
            owner = owner_of(key, self.replicas)
            if owner is not None and len(key) <= _LONGEST_KEY_REMEMBERED:
                self._known_owners.put(key, owner)
        return owner


class ShardGroup(Group):
    """The replicas of a keyed deployment. A key waits for its shard's owner, and never goes to another."""

    def __init__(self, replicas: list[RoutedReplica], table: Table, random: randomness.Random) -> None:
        super().__init__(replicas, table.at_once, random)
        by_id = {each.id: each for each in replicas}
        self._owners = [by_id.get(each or "") for each in shard_owners(table)]

    def owner_of(self, key: str) -> RoutedReplica | None:
        return self._owners[shard_of(key.encode(errors="surrogatepass"))]
