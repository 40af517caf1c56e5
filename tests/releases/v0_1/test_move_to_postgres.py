"""The store that release 0.1.0 wrote moves to Postgres whole, by a backup and a restore."""

import json
import shutil
from urllib.parse import urlsplit

import pytest

from actors.testing import check_process_leaks
from tests.e2e.shell import open_shell
from tests.releases.conftest import head_url, move_home, reserve_host
from tests.releases.v0_1.test_store import (
    NODE_OPTIONS,
    test_a_deployment_answers_its_handle_in_its_environment,
    test_a_detached_actor_calls_through_its_stored_refs_and_handles,
    test_a_notebooks_endpoints_are_served,
    test_refs_to_ended_actors_still_tell_how_they_ended,
    test_the_token_and_the_events_are_kept,
    test_unfinished_jobs_finish_and_a_finished_one_keeps_its_output,
)

__all__ = [
    "test_a_deployment_answers_its_handle_in_its_environment",
    "test_a_detached_actor_calls_through_its_stored_refs_and_handles",
    "test_a_notebooks_endpoints_are_served",
    "test_refs_to_ended_actors_still_tell_how_they_ended",
    "test_the_token_and_the_events_are_kept",
    "test_unfinished_jobs_finish_and_a_finished_one_keeps_its_output",
]

pytestmark = pytest.mark.xdist_group("release-0.1-postgres")


@pytest.fixture(scope="module")
def reopened(postgres, stored_home, tmp_path_factory):
    """The cluster has only the backup and the token: the release's home is deleted before it starts."""
    url = postgres.new_store()
    with check_process_leaks(), open_shell(tmp_path_factory.mktemp("moved")) as shell:
        shutil.copytree(stored_home, shell.home)
        (shell.folder / "cluster.toml").write_text(f'[store]\nurl = "{url}"\n')
        port = urlsplit(head_url(shell)).port
        with reserve_host(port) as reservation:
            move_home(shell.home, host := reservation.getsockname()[0])
            before = (shell.home / "head.sqlite").read_bytes()
            shell.runtime("store", "backup", "file").succeeds()
            assert (shell.home / "head.sqlite").read_bytes() == before, "its release can still open it"
            token = json.loads((shell.home / "token.json").read_text())["token"]
            shutil.rmtree(shell.home)

            restore = shell.runtime("store", "restore", "file", "--config", "cluster.toml")
            assert "3 deployments, 3 jobs" in restore.succeeds()
            assert "RUNTIME_TOKEN" in restore.errors
            options = "--host", host, "--port", str(port), "--http-port", "0", "--dashboard-port", "0"
            options += "--config", "cluster.toml"
            shell.runtime("start", *options, *NODE_OPTIONS, RUNTIME_TOKEN=token).succeeds()
            yield shell
            assert not (shell.home / "head.sqlite").exists()
