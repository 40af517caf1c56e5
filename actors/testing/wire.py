"""What `runtime.testing` needs beyond `actors.wire`. Applications need none of it, and it may change."""

from actors._base.simulation import current_simulation
from actors._base.trio_internals import private_of_trio
from actors.testing._fabric import Fabric, HostNetwork
from actors.testing._pausing import PauseSwitch

__all__ = ["Fabric", "HostNetwork", "PauseSwitch", "current_simulation", "private_of_trio"]
