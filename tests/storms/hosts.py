"""Where a storm's processes run: on this machine's loopback, or in network namespaces of their own."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import trio

# The namespaces have no route out, and this range is set aside for documentation.
_SUBNET = "192.0.2"

# It outlives even a SIGKILL of ours, which closes its stdin. Only our processes are in these namespaces.
_JANITOR = """
read -r _
for name; do
    ip netns pids "$name" | xargs -r kill -KILL
    ip netns delete "$name"
done 2>/dev/null
"""

_FIREWALL = """
table inet storm {
    set severed { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @severed drop; }
}
"""


@dataclass(frozen=True)
class Host:
    name: str
    address: str = "127.0.0.1"
    namespace: str | None = None

    def command(self, *arguments):
        return [*(("ip", "netns", "exec", self.namespace) if self.namespace else ()), *map(str, arguments)]

    async def ignore(self, others):
        """Silently drop what arrives from `others`, and from nobody else."""
        assert self.namespace is not None, "rules belong only in our own namespaces"
        rules = ["flush set inet storm severed"]
        rules += [f"add element inet storm severed {{ {other.address} }}" for other in others]
        await trio.run_process(self.command("nft", "-f", "-"), stdin="\n".join([*rules, ""]).encode())


def loopback_hosts(count):
    return [Host(f"host{number}") for number in range(count)]


def why_no_namespaces():
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        return "network namespaces need root, iproute2 and nftables"
    return None


@contextmanager
def open_namespaces(count):
    """Hosts joined by a bridge inside the first. Nothing is changed in this machine's own network."""
    unique = f"trio-actors-{secrets.token_hex(6)}"
    hosts = [Host(f"host{n}", f"{_SUBNET}.{n + 1}", f"{unique}-{n}") for n in range(count)]
    janitor = ["sh", "-c", _JANITOR, "janitor", *(host.namespace for host in hosts)]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            subprocess.run(host.command("nft", "-f", "-"), input=_FIREWALL, text=True, check=True)
        hub, *others = hosts
        _configure(hub, "link add eth0 type bridge")
        for host in others:
            _configure(
                hub,
                f"link add {host.name} type veth peer name eth0 netns {host.namespace}",
                f"link set {host.name} master eth0 up",
            )
        for host in hosts:
            _configure(host, f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up")
        yield hosts


def _configure(host, *lines):
    command = ["ip", "-netns", host.namespace, "-batch", "-"]
    subprocess.run(command, input="\n".join([*lines, ""]), text=True, check=True)
