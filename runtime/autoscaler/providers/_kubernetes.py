"""The provider that runs nodes as pods. Only the API server records them, so a new head finds them too."""

import contextlib
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Required, TypedDict, TypeVar

import trio

from runtime.autoscaler.providers import NODE_TYPE_LABEL, Instance, Invitation, NodeType, Provider
from runtime.base._settings import ConfigError
from runtime.base._tables import read_table, within
from runtime.base._tls import is_secure, tls_from_environment

try:
    import lightkube
    from lightkube.resources.core_v1 import Pod

    from runtime.autoscaler.providers._credentials import adapt_plugin
    from runtime.autoscaler.providers._pods import Template, failure_of
except ImportError as error:
    raise ConfigError(
        f"kubernetes needs an extra ({error}); pip install 'trio-actors[kubernetes]'."
    ) from None

T = TypeVar("T")

CLUSTER_LABEL = "runtime/cluster"

_CALL_SECONDS = 30.0
_CALLS_AT_ONCE = 16
_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?")
_Name = Annotated[str, "a name in quotes: up to 63 lower-case letters, digits and hyphens", _NAME.fullmatch]


class _Options(TypedDict, total=False):
    cluster: Required[_Name]
    template: str
    token_secret: _Name
    tls_secret: _Name
    namespace: _Name
    kubeconfig: str
    context: str


class KubernetesProvider(Provider):
    keys = tuple(_Options.__annotations__)
    node_type_keys = ("template",)
    path_keys = ("template", "kubeconfig")

    def __init__(self, options: Mapping[str, Any], node_types: Sequence[NodeType]) -> None:
        super().__init__(options, node_types)
        with within("[provider]"):
            _check_kubeconfig(read_table(options, _Options))
        self._cluster: str = options["cluster"]
        self._token_secret: str = options.get("token_secret", "runtime-token")
        self._tls_secret: str = options.get("tls_secret", "runtime-tls")
        self._templates = {each.name: _template_of(each, options) for each in node_types}
        self._client = _make_client(options)
        self._threads = trio.CapacityLimiter(_CALLS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def open(self, invitation: Invitation) -> AsyncIterator[None]:
        if "tls_secret" in self.options and not is_secure(invitation.head_url):
            raise ConfigError(
                "[provider] has a tls_secret, but the head has no TLS; start it with --tls-cert."
            )
        tls = tls_from_environment()
        if tls and tls.check_names and not all(each.names_tls_files for each in self._templates.values()):
            raise ConfigError(
                "The head checks names, but pods would share a certificate that cannot name their addresses; "
                "have each template bring one for its pod, or leave out --tls-check-names."
            )
        self.invitation = invitation
        # At its default level, the HTTP client logs every poll.
        logging.getLogger("httpx2").setLevel(logging.WARNING)
        with contextlib.closing(self._client):
            yield

    async def launch(self, node_type: NodeType, key: str) -> None:
        pod = self._templates[node_type.name].fill(
            name=key,
            labels={CLUSTER_LABEL: self._cluster, NODE_TYPE_LABEL: node_type.name},
            command=self.invitation.command(node_type, key),
            resources=node_type.resources,
            token_secret=self._token_secret,
            tls_secret=self._tls_secret if is_secure(self.invitation.head_url) else None,
        )
        try:
            await self._call(lambda: self._client.create(pod))
        except lightkube.ApiError as error:
            # A contended quota also gives status 409, but then there is no pod, so the reason is checked.
            if error.status.reason != "AlreadyExists":
                raise

    async def terminate(self, key: str) -> None:
        try:
            await self._call(lambda: self._client.delete(Pod, key))
        except lightkube.ApiError as error:
            if error.status.code != HTTPStatus.NOT_FOUND:
                raise

    async def instances(self) -> list[Instance]:
        pods = await self._call(lambda: list(self._client.list(Pod, labels={CLUSTER_LABEL: self._cluster})))
        return [
            Instance(str(metadata.name), node_type, failure_of(pod))
            for pod in pods
            if (metadata := pod.metadata)
            and (node_type := (metadata.labels or {}).get(NODE_TYPE_LABEL))
            and metadata.deletionTimestamp is None
        ]

    async def _call(self, call: Callable[[], T]) -> T:
        """Call the API in a thread, as lightkube's async client runs credential plugins with asyncio."""
        with trio.move_on_after(_CALL_SECONDS):
            try:
                return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._threads)
            except KeyError as error:
                if error.args != ("token",):
                    raise
                raise ConfigError("the kubeconfig's exec plug-in gave no token; use one that does") from None
        raise TimeoutError(f"{self._client.config.cluster.server} did not answer in {_CALL_SECONDS:g} s")


def _check_kubeconfig(options: _Options) -> None:
    # Falling back on ~/.kube/config would launch pods wherever kubectl happened to point last.
    if "kubeconfig" not in options and ("context" in options or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise ConfigError(
            'kubeconfig is missing; write one like kubeconfig = "~/.kube/config", or run the head in a pod.'
        )


def _template_of(node_type: NodeType, options: Mapping[str, Any]) -> Template:
    path = node_type.options.get("template", options.get("template"))
    if not isinstance(path, str):
        raise ConfigError(
            f'[node_types.{node_type.name}] has no template; write template = "node.yaml" there, '
            "or in [provider]."
        )
    template = Template(Path(path))
    template.check_gpus(node_type.name, node_type.resources.get("GPU", 0))
    return template


def _make_client(options: Mapping[str, Any]) -> lightkube.Client:
    path = options.get("kubeconfig")
    try:
        if path is None:
            config = lightkube.KubeConfig.from_service_account(_SERVICE_ACCOUNT)
        else:
            config = lightkube.KubeConfig.from_file(path)
        if chosen := config.get(options.get("context")):
            adapt_plugin(chosen)
        # The client's default timeout, 10 s for each step of a request, ends threads that `_call` abandons.
        return lightkube.Client(chosen, namespace=options.get("namespace"))
    except Exception as error:
        # A malformed file can raise anything. It holds credentials, so only harmless errors are quoted.
        why = error if isinstance(error, lightkube.ConfigError | OSError) else type(error).__name__
        source = "the pod's service account" if path is None else f"kubeconfig {path}"
        raise ConfigError(f"[provider] {source} cannot be used ({why}); check it with kubectl.") from None
