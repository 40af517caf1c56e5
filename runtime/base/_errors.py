"""The cluster's own errors."""

from actors import ActorError, ActorUnreachable, SpawnFailed
from runtime.base._public import public


@public
class Infeasible(SpawnFailed):
    """No node could ever provide the resources and labels that were asked for. See `wait_for_node`."""


@public
class EnvSetupFailed(SpawnFailed):
    """The code or environment that an actor needs could not be set up on its node."""


@public
class SharedValueUnavailable(ActorError):
    """A shared value is lost, or there is too little memory for it. A call that needed it did not run."""

    def __init__(self, id: str, reason: str) -> None:
        super().__init__(id, reason)
        self.id = id
        """Tells this shared value from others."""
        self.reason = reason
        """What happened, and what to do about it."""

    def __str__(self) -> str:
        return f"cannot use the shared value {self.id}: {self.reason}"


class InstallerKilled(Exception):
    """Something else killed an environment's installer, such as the kernel when memory ran out."""


@public
class NoCluster(ActorUnreachable):
    """No cluster is running at the address, or no address is known."""

    def __str__(self) -> str:
        return f"no cluster is running at {self.actor} ({self.reason}); start one with `runtime start`"


class NoAnswer(NoCluster):
    """Something listens at the address, and did not answer as a head does."""

    def __str__(self) -> str:
        other = "ws://" if self.actor.startswith("wss://") else "wss://"
        return (
            f"something listens at {self.actor}, but no head answered ({self.reason}); check the port, and "
            f"whether the address should begin with {other}"
        )


class NoLeadingHead(NoCluster):
    """A standby head answered, and no leader did."""

    def __str__(self) -> str:
        return f"no head that leads the cluster can be reached: {self.reason}"


class HeadDown(NoCluster):
    """Nothing answers for the head, though a node is running on this machine."""

    def __str__(self) -> str:
        return (
            f"the head at {self.actor} is down ({self.reason}), but a node is still running here, with its "
            "actors; `runtime logs head` on the head's machine says why, and `runtime start` there brings "
            "the head back"
        )


@public
class StoreUnavailable(ActorError):
    """The store of keyed state cannot be reached, or is full. Calls work again once it is back."""

    def __init__(self, reason: str, may_have_run: bool = False) -> None:
        super().__init__(reason, may_have_run)
        self.reason = reason
        """What is wrong with the store."""
        self.may_have_run = may_have_run
        """Whether the turn may have committed. If not, it left nothing behind."""

    def __str__(self) -> str:
        outcome = "; the change may or may not have been stored" if self.may_have_run else ""
        return f"the store of keyed state is unavailable: {self.reason}{outcome}"
