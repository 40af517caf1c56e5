from contextlib import closing
from dataclasses import replace
from pathlib import Path

import actors
from runtime.head.storage._connection import StoreSetup
from runtime.head.storage._store import Store
from runtime.model._bundle import CodePath, bundle_of
from runtime.model._env_spec import EnvSpec
from runtime.model._gangs import GangShape, ReservationSpec
from runtime.model._jobs import JobRecord, JobStatus, Output
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec, Program
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import Versions
from runtime.store._head_records import EndedActor
from runtime.store._head_schema import HEAD_STORE, raise_epoch
from runtime.store._opening import open_database
from runtime.store._secrets import Keyring, key_from

SECRET = "swordfish-and-chips"
BUNDLE = bundle_of({"app.py": b"pass"})


def setup_of(place, token="token", *earlier):
    return StoreSetup(place, Keyring(key_from(token), map(key_from, earlier)), syncs=False)


async def spawn_store(supervisor, place, epoch=None, journal=None):
    return await supervisor.spawn(Store, setup_of(place), epoch, journal)


def transact(place, work):
    with closing(open_database(place, HEAD_STORE)) as database, database.transaction("write") as transaction:
        return work(transaction)


def run_sql(place, query):
    return transact(place, lambda transaction: transaction.run(query)())


def change(place, statement, *values):
    transact(place, lambda transaction: transaction.run(statement, *values))


def take_over(place):
    return transact(place, raise_epoch)


def contents_of(place):
    if isinstance(place, Path):
        return b"".join(file.read_bytes() for file in place.parent.glob(f"{place.name}*"))
    rows = [row for table in HEAD_STORE.tables for row in run_sql(place, f"SELECT * FROM {table}")]
    return b"".join(each for row in rows for each in row if isinstance(each, bytes))


async def fill(store):
    """Put a row into each table, with the secret wherever a program is stored."""
    code = CodePath("app", "Class", BUNDLE.digest)
    program = Program("Class", code, b"", 1.0, env=EnvSpec(variables={"KEY": SECRET}))
    await store.put_code(BUNDLE)
    for id in "named", "gone":
        await store.add_actor(spec := ActorSpec(id, id, program, name=id))
        await store.update_actor(id, id, 2, Grant("node", ()), True, actors.Killed())
    await store.remove_actor(EndedActor(spec, 2, True, actors.Stopped(), None))
    deployment = DeploymentSpec("model", program, 1, 1, 1, 1)
    for depth in range(3):
        await store.put_deployment(Versions(replace(deployment, replicas=depth + 1), deployment, 0.1, depth))
    await store.put_job(JobRecord(JobStatus("job", ["true"], 0.0), program))
    await store.add_job_output("job", Output(0, b"hello"), 100)
    await store.put_reservation(ReservationSpec("gang", GangShape((), "pack"), "owner"), None, False)
    await store.add_dead_node("dead")
    await store.add_loss("named", "dead")
    await store.put_expected_nodes(b"nodes")


async def read_everything(store):
    simple = "actors ended_actors names floor reservations deployments jobs dead_nodes expected_nodes"
    return {name: await getattr(store, f"read_{name}")() for name in simple.split()} | {
        "earlier": await store.read_earlier("model", 1),
        "output": await store.read_job_output("job", 0, 100),
        "losses": await store.read_losses("named"),
        "code": await store.read_code(BUNDLE.digest),
    }
