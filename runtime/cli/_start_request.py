"""What `runtime start` was asked for, and whether daemons that already run are the same."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from actors.wire import parse_url
from runtime.base._home import Home
from runtime.base._resources import Resources
from runtime.base._tls import TlsFiles
from runtime.cli._failures import CommandFailed
from runtime.model._cluster_file import ClusterFile
from runtime.model._daemons import NodeSpec, Ready
from runtime.model._needs import Labels


@dataclass(frozen=True)
class Request:
    """None stands for an option that was left out."""

    home: Home
    resources: Resources
    named_resources: tuple[str, ...]
    """Those that the options name. The others were detected."""
    tls: TlsFiles | None
    has_config: bool
    address: str | None
    labels: Labels
    host: str | None
    port: int | None
    http_port: int | None
    grpc_port: int
    dashboard_port: int | None
    block: bool

    def spec_fields(self, host: str, ports: tuple[int, ...]) -> dict[str, Any]:
        return {"home": str(self.home.path), "tethered": self.block, "host": host, "ports": ports}

    def node_spec(self, host: str, ports: tuple[int, ...], head_url: str, token: str) -> NodeSpec:
        return NodeSpec(
            **self.spec_fields(host, ports),
            head_url=head_url,
            token=token,
            resources=self.resources,
            labels=self.labels,
            beside_head=self.address is None,
            grpc_port=self.grpc_port,
        )

    def join_digest(self) -> str:
        ports = self.http_port or 0, self.grpc_port
        return _digest(self.address, self.host, ports, self.resources, self.labels, self.tls)

    def head_options(
        self, host: str, ready: Ready, tls: TlsFiles | None, config: ClusterFile
    ) -> dict[str, str]:
        """Describe a head that has just started, for `check_same`."""
        ports = {"--port": str(parse_url(ready.url)[1]), "--dashboard-port": str(ready.second_port)}
        return {"--host": host, **ports, "TLS files": _digest(tls), "--config": _config_digest(config)}

    def node_options(self, ready: Ready) -> dict[str, str]:
        ports = {"--http-port": ready.url.rpartition(":")[2], "--grpc-port": str(ready.second_port)}
        return {**ports, "--labels": _as_json(self.labels), "--resources": _as_json(self.resources)}

    def check_same(self, config: ClusterFile, running: dict[str, str], url: str) -> None:
        """Fail if an option differs from the running cluster's. One that was left out, or port 0, fits."""
        shown = {
            "--host": self.host,
            "--port": self.port,
            "--http-port": self.http_port,
            "--grpc-port": self.grpc_port,
            "--dashboard-port": self.dashboard_port,
            "--labels": self.labels and _as_json(self.labels),
        }
        differences = [
            f"{flag} {running[flag]}" if flag in running else f"an unknown {flag}"
            for flag, value in shown.items()
            if value and str(value) != running.get(flag)
        ]
        offered = json.loads(running.get("--resources", "{}"))
        differences += [
            f"{offered.get(name, 0):g} {name}"
            for name in self.named_resources
            if offered.get(name, 0) != self.resources.get(name, 0)
        ]
        if self.tls and _digest(self.tls) != running.get("TLS files"):
            differences.append("other TLS files" if url.startswith("wss:") else "no TLS")
        if self.has_config and _config_digest(config) != running.get("--config"):
            differences.append("a different --config")
        if differences:
            raise CommandFailed(
                f"a cluster is already running at {url}, with {' and '.join(differences)}; to change that, "
                "run `runtime stop` first"
            )


def _config_digest(config: ClusterFile) -> str:
    # The store's description has no password, so none can be guessed from the digest.
    return _digest(config.settings, config.scaling, str(config.store))


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=repr)


def _digest(*values: object) -> str:
    return hashlib.sha256(_as_json(values).encode()).hexdigest()[:16]
