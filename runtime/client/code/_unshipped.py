"""Code in a simulated cluster, whose workers share their client's process and so need nothing shipped."""

from typing import Any

from actors import wire
from runtime.client.code._snapshots import name_of
from runtime.model._bundle import CodePath


class CodeTable:
    """Names classes and functions, even those that are defined inside a function."""

    def __init__(self) -> None:
        self._paths: dict[int, CodePath] = {}
        self._targets: dict[tuple[str, str], Any] = {}

    def path_of(self, target: Any) -> CodePath:
        if id(target) not in self._paths:
            module, name = wire.module_name_of(target), name_of(target)
            if (module, name) in self._targets:  # It has been defined again, which makes a new version.
                module = f"{module}#{len(self._targets)}"
            self._targets[module, name] = target
            self._paths[id(target)] = CodePath(module, name, None)
        return self._paths[id(target)]

    def find(self, module: str, name: str) -> Any:
        """Return None for one of the runtime's own actors, which is imported as usual."""
        return self._targets.get((module, name))


def code_table_of(endpoint: wire.Endpoint) -> CodeTable | None:
    """Return None unless the endpoint is on a simulated cluster's network."""
    return getattr(endpoint.network, "code_table", None)


def is_simulated(endpoint: wire.Endpoint) -> bool:
    return code_table_of(endpoint) is not None
