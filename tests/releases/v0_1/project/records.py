"""One of each public record."""

import actors
import runtime
from actors.testing import Limits
from runtime.autoscaler.providers import Instance, Invitation, NodeType

CPU = {"CPU": 2.0}
ZONE = {"zone": "a"}

RECORDS = [
    actors.Crashed("ValueError", "wrong", "Traceback"),
    actors.Killed(),
    actors.Stopped("itself"),
    actors.ProcessExited(code=3, signal=9),
    actors.OutOfMemory("too much"),
    actors.Stalled("a stack"),
    actors.NodeLost("node"),
    actors.ActorInfo("id", 2, 1234, "node"),
    actors.ChildInfo("child", None, "transient", 2, True),
    actors.SupervisorEvent("died", "child", None, 2, actors.Killed()),
    Limits(flush_timeout=7.0),
    runtime.Env(pip=["emoji"], env_vars={"MODE": "fast"}, working_dir="site", py_modules=["lib"]),
    runtime.Autoscale(1, 4, 8.0, 15.0),
    runtime.Settings(node_timeout=20, tracing=True),
    runtime.TlsFiles("/ca.pem", "/cert.pem", "/key.pem"),
    runtime.Status(
        head=runtime.HeadStatus(1234, "ws://head"),
        http_url="http://node",
        nodes=[
            runtime.NodeStatus("id", "alive", 5, "ws://node", "http://node", CPU, {}, "node:1", ZONE, "idle")
        ],
        demands=[runtime.Demand(CPU, 3, "busy", ZONE, "all in use")],
        deployments=[
            runtime.DeploymentStatus(
                "prices",
                "ready",
                "1",
                "/prices",
                1,
                [runtime.ReplicaStatus("id", "running", "1", 6, "id", 0)],
            )
        ],
        grpc_address="node:1",
        pending_nodes=[runtime.PendingNode("small-1", "small", 1.5)],
        failed_nodes=[runtime.FailedNode("small-2", "small", "no quota", 2.5)],
        resources=CPU,
        used=CPU,
    ),
    NodeType("small", CPU, ZONE, 1, 4, {"template": "node.yaml"}),
    Instance("small-1", "small", "no quota"),
    Invitation("ws://head", "token"),
]
