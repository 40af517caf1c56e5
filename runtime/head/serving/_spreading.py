"""Moving a deployment's displaced replicas, one at a time, once there is a node that has fewer of them."""

from collections.abc import Callable
from functools import partial

from actors.wire import ChangeNotifier, next_tick, tick
from runtime.base._waiting import first_of
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.serving._course import Course
from runtime.head.serving._health import HealthWatch
from runtime.head.serving._rollout import Rollout
from runtime.services._serving import CHECK_INTERVAL_SECONDS

_PAUSE_SECONDS = 2.0


class Spreader:
    def __init__(
        self, name: str, head: HeadContext, directory: Directory, course: Course, rollout: Rollout
    ) -> None:
        self._name = name
        self._head = head
        self._directory = directory
        self._course = course
        self._rollout = rollout
        self._has_changed = False
        self._changes = ChangeNotifier()

    def note_change(self) -> None:
        """Call this whenever the deployment's versions or replicas have changed."""
        self._has_changed = True
        self._changes.notify()

    async def run(self, announce: Callable[[str, str], None], reconcile: Callable[[], None]) -> None:
        """`announce` is given each replica that is about to move, and the node that it should go to."""
        rollout = self._rollout
        while True:
            await self._changes.wait_until(lambda: rollout.displaced or rollout.moving)
            await tick(_PAUSE_SECONDS)
            if (moving := rollout.moving) is not None:
                starting = rollout.on_their_way(rollout.replicas[moving].revision)
                if self._course.attempt is not None or not await self._directory.is_any_placed(starting):
                    rollout.moving = None  # The room has gone to other work, or there is more urgent work.
                    reconcile()
                continue
            self._has_changed, seen = False, await self._head.scheduler.wait_for_change(None)
            if (move := await self._choose_move()) is not None:
                announce(*move)
                rollout.move(move[0])
                reconcile()
            else:
                wait_for_own_change = partial(self._changes.wait_until, lambda: self._has_changed)
                await first_of(partial(self._head.scheduler.wait_for_change, seen), wait_for_own_change)

    def has_moved(self, id: str) -> bool:
        """Whether the replica is to drain because its successor on another node now serves."""
        return id == self._rollout.moving and self._rollout.replicas[id].revision in self._course.revisions

    async def wait_until_idle(self, id: str, health: HealthWatch) -> None:
        """Nobody asked for a move, so it cuts no request, however long. But keys must move at once."""
        versions = self._course.wanted
        if versions is None or versions.current.keyed:
            return

        def must_end() -> bool:
            return id not in self._rollout.replicas or self._course.wanted is not versions

        while True:
            with next_tick(2 * CHECK_INTERVAL_SECONDS):
                await self._changes.wait_until(must_end)
                return
            if not health.latest.ongoing:
                return

    async def _choose_move(self) -> tuple[str, str] | None:
        course, versions = self._course, self._course.wanted
        for spec in versions.specs if versions else ():
            node = await self._head.scheduler.next_node_for(spec.needs, self._name)
            if node is None or spec.needs.pack or course.attempt or course.wanted is not versions:
                continue
            if id := self._rollout.choose_to_move(course.goal(), spec.revision, node):
                return id, node
        return None
