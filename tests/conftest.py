import gc
import os
from pathlib import Path

import pytest
import trio

from actors.wire import registrations
from tests.clusters import rig_in_thread
from tests.postgres import open_postgres


def pytest_collection_modifyitems(items):
    """The storms are long and mostly wait, so others should be left to run beside them."""
    early = "tests/actors/", "tests/kubernetes/", "tests/storms/"
    items.sort(key=lambda item: not item.nodeid.startswith(early))


def pytest_collection_finish():
    """Looking through the tests and their libraries at every garbage collection took 3% of the run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def runtime_home(tmp_path, monkeypatch):
    """No test sees the cluster of whoever runs the tests."""
    home = tmp_path / "runtime-home"
    monkeypatch.setenv("RUNTIME_HOME", str(home))
    for name in "ADDRESS", "TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY":
        monkeypatch.delenv(f"RUNTIME_{name}", raising=False)
    return home


@pytest.fixture(autouse=True)
def forget_registrations():
    """A test's `register_type` and `allow_pickle` would otherwise reach the workers of later tests."""
    yield
    if registrations.types or registrations.pickled:
        registrations.types.clear()
        registrations.by_class.clear()
        registrations.pickled.clear()
        registrations.note_change()


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """One cluster of two nodes, for the tests that break neither."""
    path = tmp_path_factory.mktemp("shared-cluster")
    with rig_in_thread(path, {"CPU": 4, "left": 100}, {"CPU": 4, "right": 100}) as rig:
        yield rig


@pytest.fixture(scope="session")
def running_store(shared_cluster):
    """Starts the shared cluster's key store, whose process would otherwise look like a test's leak."""

    async def list_keys():
        async with shared_cluster.connect() as cluster, cluster.keys("none") as keys:
            await anext(keys, None)

    trio.run(list_keys)


@pytest.fixture
async def cluster(shared_cluster, no_leaks):
    """A connection of this test's own. Its deployments are removed afterwards, and nothing may be left."""
    async with shared_cluster.connect() as connected:
        yield connected
        for deployment in (await connected.status()).deployments:
            await connected.undeploy(deployment.name)


@pytest.fixture(scope="session")
def postgres():
    """A real server, which a test may stop or restart if it leaves it running."""
    with open_postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty store of this test's own."""
    return postgres.new_store()


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request):
    """Runs a test on each store, as in `open_rig(path, store=store_url)`. List it before `no_leaks`."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


def download(model, *files):
    """The folder that holds these files of a model."""
    import huggingface_hub

    try:
        paths = [huggingface_hub.hf_hub_download(model, file) for file in files]
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot get {model} from Hugging Face: {error}")
    finally:
        huggingface_hub.close_session()
    return Path(paths[0].removesuffix(files[0]))


@pytest.fixture(scope="session")
def embedding_model():
    return download("Xenova/all-MiniLM-L6-v2", "tokenizer.json", "onnx/model.onnx")


@pytest.fixture(scope="session")
def language_model():
    return download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", "tokenizer.json", "model.safetensors"
    )
