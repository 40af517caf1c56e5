"""What every worker would otherwise do for itself as it starts, done once before they are forked."""

import encodings.idna  # noqa: F401  # for binding and dialling

import actors
import runtime._api  # noqa: F401
from actors.wire import Address, Location, Registry, ValueCodec, interface_of
from runtime._needs import Grant
from runtime._settings import Settings
from runtime._specs import ActorSpec, Assignment, Exit, Program, ReplicaRole
from runtime.code import CodePath
from runtime.node._agent import Agent
from runtime.node._boot import BOOT, Boot, NodeFacts, Worker
from runtime.serve._replica import Replica
from runtime.tasks._runner import Runner


def rehearse() -> None:
    """Converters are built on first use, which would take a third of a worker's start."""
    address = Address("", witness=Address(""))
    program = Program("", CodePath("", "", None), None, 0.0)
    spec = ActorSpec("", "", program, replica=ReplicaRole("", "", 1, 1))
    facts = NodeFacts("", "", address, address, "", Settings())
    BOOT.decode(BOOT.encode(Boot(facts, Assignment(spec, 1, grant=Grant("")), None)))
    for value in Location(address, 1, 0, None, 1), Exit(actors.Stopped()):
        codec = ValueCodec(type(value))
        codec.decode(codec.encode(value))

    for name in "report_started", "report_ended":
        interface_of(Agent).message(name)
    for cls in Registry, Worker, Replica, Runner:
        interface = interface_of(cls)
        for name in interface.handlers:
            interface.method(name)
