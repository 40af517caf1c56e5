"""What a deployment serves over HTTP and gRPC. It is stored with the spec, and is all an ingress knows."""

import hashlib
import hmac
from dataclasses import field

from actors import NameTaken
from actors.basics import dataclass

DEFAULT_REQUEST_TIMEOUT = 60.0


@dataclass(frozen=True)
class PublicMethod:
    stream: bool
    idempotent: bool
    shielded: bool = False
    raw_reply: bool = False
    takes_stream: bool = False
    """Whether gRPC's client sends a stream. `stream` is then true as well, as for any duplex call."""


@dataclass(frozen=True)
class Exposure:
    route: str | None
    methods: dict[str, PublicMethod]
    has_app: bool = False
    openapi: str = ""
    grpc_methods: dict[str, PublicMethod] = field(default_factory=dict)
    """The gRPC methods by path, such as "/package.Service/Method"."""
    token_hash: str | None = None
    request_timeout: float = DEFAULT_REQUEST_TIMEOUT
    cors_origins: tuple[str, ...] = ()
    """The origins as browsers write them, or only "*"."""
    keyed: bool = False
    """Whether a key comes between the route and each method's name."""
    grpc_files: tuple[bytes, ...] = ()
    """The compiled .proto files of the gRPC methods, for reflection. Each comes after its imports."""

    @property
    def grpc_services(self) -> set[str]:
        return {path.split("/")[1] for path in self.grpc_methods}

    def admits(self, authorization: bytes) -> bool:
        """Whether a request with this Authorization header may use the deployment."""
        if self.token_hash is None:
            return True
        scheme, _, token = authorization.partition(b" ")
        return hmac.compare_digest(hash_token(token.strip()), self.token_hash) and scheme.lower() == b"bearer"

    def clash_with(self, other: "Exposure") -> str | None:
        if self.route is not None and self.route == other.route:
            return f"the route {self.route}"
        shared = self.grpc_methods.keys() & other.grpc_methods.keys()
        return f"the gRPC method {min(shared)[1:]}" if shared else None


def check_no_clash(exposure: Exposure | None, other_name: str, other: Exposure | None) -> None:
    if exposure and other and (clash := exposure.clash_with(other)):
        raise NameTaken(f"the deployment {other_name!r} already serves {clash}; undeploy it or pick another")


def hash_token(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()
