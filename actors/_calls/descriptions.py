"""The form in which a ref is sent in a message. The head stores it, so keep its names."""

from actors._base.addresses import Location, Service
from actors._base.quick_dataclass import dataclass
from actors._values.codec import ValueCodec


@dataclass(frozen=True)
class Description:
    kind: str
    """The key in an endpoint's `target_kinds` of the function that rebuilds the target."""
    id: str
    label: str
    class_name: str
    home: Service | None = None
    """The service that knows where the actor is. None if the actor and the message are both local."""
    hint: Location | None = None
    """Where the sender last saw the actor."""
    via: str | None = None
    """For a message that stays in this process, the id of the endpoint that can reach `home`."""
    key: str | None = None
    """The routing key of a deployment's handle."""


DESCRIPTION_CODEC = ValueCodec(Description, "ref")
