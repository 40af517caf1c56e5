"""What is public must keep working, so it changes only on purpose, and the reference has all of it."""

import dataclasses
import importlib
import inspect
import pickle
import re

import pytest

from tests.manual import prose
from tests.runtime.cli.test_manners import all_commands

PUBLIC = {
    "actors": """
        Actor Actor.lifespan batched blocking idempotent shielded stream open_background
        register_type allow_pickle
        current current_incarnation exit tell stop kill wait_dead info ActorInfo
        readonly set_timer cancel_timer post commits use_idempotency_key
        current_key current_request_id use_request_id count_unclaimed_errors
        open_supervisor Supervisor Supervisor.spawn Supervisor.children Supervisor.events
        ChildInfo SupervisorEvent Strategy Restart
        Cause Crashed Crashed.from_error Killed NodeLost OutOfMemory ProcessExited Stalled Stopped
        ActorError ActorDied ActorNotFound ActorUnreachable CallCycle EncodingError NameTaken Overloaded
        RemoteError SpawnFailed TooManyRestarts Unauthorized UnknownMethod
    """,
    "actors.sync": """
        tell stop kill wait_dead info ref submit
        open_supervisor Supervisor Supervisor.spawn Supervisor.children Supervisor.events
    """,
    "actors.testing": """
        open_network Limits Host Host.spawn MemoryNetwork MemoryNetwork.add_host MemoryNetwork.delay
        MemoryNetwork.cut MemoryNetwork.partition MemoryNetwork.heal
        MemoryNetwork.pause MemoryNetwork.resume MemoryNetwork.kill
        check_leaks check_process_leaks LeakError
    """,
    "runtime": """
        connect open_cluster current_cluster Settings TlsFiles Env
        Cluster Cluster.address Cluster.http_url Cluster.grpc_address Cluster.status Cluster.request_capacity
        Cluster.spawn Cluster.lookup Cluster.list_actors Cluster.open_supervisor Cluster.run Cluster.map
        Cluster.reserve Slot ReservationStatus
        Cluster.deploy Cluster.promote Cluster.rollback Cluster.undeploy Cluster.open_pool
        Cluster.keys Cluster.delete_key StoreUnavailable BacklogStatus
        ClusterSupervisor ClusterSupervisor.spawn ClusterSupervisor.children ClusterSupervisor.events
        Autoscale with_key multiplexed
        endpoint asgi grpc_method current_request Request Request.headers HTTPError
        Status HeadStatus NodeStatus PendingNode FailedNode Demand DeploymentStatus ReplicaStatus
        RequestCounts
        Cluster.share SharedValueUnavailable
        Infeasible EnvSetupFailed NoCluster ConfigError
    """,
    "runtime.sync": "connect open_cluster current_cluster Cluster Cluster.close Cluster.submit",
    "runtime.testing": """
        open_simulated_cluster SimulatedCluster SimulatedCluster.nodes SimulatedCluster.node_of
        SimulatedCluster.kill SimulatedCluster.restart SimulatedCluster.pause SimulatedCluster.resume
        SimulatedCluster.partition SimulatedCluster.heal SimulatedCluster.random_faults
    """,
    "runtime.autoscaler.providers": """
        Provider Provider.keys Provider.node_type_keys Provider.path_keys
        Provider.open Provider.launch Provider.terminate Provider.instances
        NodeType Instance Invitation Invitation.command INSTANCE_LABEL NODE_TYPE_LABEL
    """,
}
COMMANDS = {
    *("start", "token", "stop", "handover", "status", "tree", "logs", "events", "dashboard", "inspect"),
    *("serve", "deploy", "promote", "rollback", "undeploy", "completion"),
    *("job", "job submit", "job list", "job status", "job logs", "job stop"),
    *("keys", "store", "store backup", "store restore"),
}

ENTRY = re.compile(r"`(?P<usage>await |async with |with |@)?(?P<name>[\w.]+)(?P<parameters>\(.*?\))?`")


def fields_of(value):
    return {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()


def exported_by(module_name):
    """Each name, and each member of a class that is not a field, with its value."""
    module = importlib.import_module(module_name)
    found = {}
    for name in module.__all__:
        if not inspect.ismodule(value := getattr(module, name)):
            found[name] = value
        for base in getattr(value, "__mro__", ()) if inspect.isclass(value) else ():
            is_listed_elsewhere = (module_name, base.__module__) == ("runtime.testing", "runtime")
            if base.__module__.partition(".")[0] in ("actors", "runtime") and not is_listed_elsewhere:
                members = {each for each in vars(base) if not each.startswith("_")} - fields_of(value)
                found |= {f"{name}.{each}": getattr(value, each) for each in members}
    return found


def entries_for(module_name):
    """Each name in the first column of the module's tables, with what the second column says."""
    section = prose("reference/api.md").split(f"\n## `{module_name}`\n")[1].split("\n## ")[0]
    for names, description in re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE):
        for entry in ENTRY.finditer(names):
            yield entry, description


def parameters_of(name, value):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if not (each.name == "self" and "." in name)
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize("module", PUBLIC)
def test_the_names_are_exactly_these(module):
    assert set(exported_by(module)) == set(PUBLIC[module].split())


def test_the_commands_are_exactly_these():
    assert {" ".join(path[1:]) for path, _ in all_commands()} == {"", *COMMANDS}


def test_the_synchronous_cluster_declares_every_member_of_the_cluster():
    source = inspect.getsource(importlib.import_module("runtime.sync").Cluster)
    declared = set(
        re.findall(r"^ {8}(?:def )?(\w+)[(:]", source.partition("if TYPE_CHECKING:")[2], re.MULTILINE)
    )
    assert {f"Cluster.{name}" for name in declared} == {
        name for name in exported_by("runtime") if name.startswith("Cluster.")
    }


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("actors.testing.fixtures", {"supervisor", "network", "no_leaks"}),
        ("runtime.testing.fixtures", {"simulated_cluster", "cluster_seed"}),
    ],
)
def test_the_fixtures_are_exactly_these(module, names):
    values = vars(importlib.import_module(module)).items()
    ours = {name for name, value in values if getattr(value, "__module__", "") == module}
    assert {name for name in ours if not name.startswith("_")} == names


@pytest.mark.parametrize("module", PUBLIC)
def test_the_reference_has_every_name_with_its_signature_or_its_fields(module):
    exported, entries = exported_by(module), list(entries_for(module))
    assert sorted(entry["name"] for entry, _ in entries) == sorted(exported)
    for entry, description in entries:
        name, value = entry["name"], exported[entry["name"]]
        if entry["parameters"] is None:
            assert entry["usage"] == "@" or not inspect.isfunction(value), name
            assert fields_of(value) <= set(re.findall(r"`(\w+)`", description)), name
        elif entry["parameters"] != "(...)":
            assert entry["parameters"] == parameters_of(name, value), name
            assert (entry["usage"] == "await ") == inspect.iscoroutinefunction(value), name


@pytest.mark.parametrize("module", ["actors", "actors.sync", "runtime", "runtime.sync"])
def test_classes_and_functions_are_stored_by_their_public_names(module):
    for name, value in exported_by(module).items():
        if "." not in name and (inspect.isclass(value) or inspect.isfunction(value)):
            assert (value.__module__, pickle.loads(pickle.dumps(value))) == (module, value), name


@pytest.mark.parametrize("module", PUBLIC)
def test_every_class_function_and_method_has_a_docstring(module):
    for name, value in exported_by(module).items():
        if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property):
            # A dataclass with no docstring gets its signature as one.
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name


@pytest.mark.parametrize("method", ["spawn", "deploy", "map"])
def test_the_synchronous_cluster_declares_every_option(method):
    source = inspect.getsource(importlib.import_module("runtime.sync"))
    declared = source.split(f"class _{method.title()}Options(")[1].split("\n\n")[0]
    parameters = inspect.signature(getattr(importlib.import_module("runtime").Cluster, method)).parameters
    options = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert set(re.findall(r"^ +(\w+):", declared, re.MULTILINE)) == options - {"return_errors"}
