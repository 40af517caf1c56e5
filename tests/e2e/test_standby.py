"""Two machines with a head each, as their operator sees them."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from runtime.base._home import Home
from tests.clusters import is_alive
from tests.e2e.shell import FREE_PORTS, live_nodes, wait_until
from tests.e2e.test_scaling import CONFIG, launched_pids
from tests.manual import commands_in, examples, matches


@pytest.mark.timeout(300)
def test_the_operator_the_metrics_and_the_providers_node_follow_a_departing_head(
    postgres, postgres_url, shell, other_shell, tmp_path
):
    config = tmp_path / "cluster.toml"
    config.write_text(CONFIG.format(idle=600, least=1) + f'[store]\nurl = "{postgres_url}"\n')
    shell.start("--cpus", "0", "--config", config)
    [launched] = wait_until(lambda: launched_pids(shell.status()))
    assert "has no standby" in shell.runtime("handover").fails()

    second = "start", *FREE_PORTS, "--cpus", "0", "--config", config
    assert "has another token; set RUNTIME_TOKEN" in other_shell.runtime(*second).fails()
    said = other_shell.runtime(*second, RUNTIME_TOKEN=Home(shell.home).read_token()).succeeds()
    old, new = (Home(each.home).head_url() for each in (shell, other_shell))
    assert f"stands by for {old}" in said
    wait_until(lambda: shell.status()["head"]["standbys"] == [new])

    os.kill(departing := shell.status()["head"]["pid"], signal.SIGTERM)
    wait_until(lambda: not is_alive(departing))
    metrics = (
        re.search(r"http[^#]+", other_shell.runtime("dashboard", "--no-browser").succeeds())[0] + "metrics"
    )

    # The first machine's own head is down, but its node has recorded the other.
    assert re.search(f"^Head +{new} ", shell.runtime("status").succeeds())
    wait_until(lambda: launched in [each["pid"] for each in live_nodes(other_shell.status())])

    def scrape():
        headers = {"Authorization": f"Bearer {Home(shell.home).read_token()}"}
        return httpx.get(metrics, headers=headers, trust_env=False, timeout=60)

    postgres.stop()
    try:
        wait_until(lambda: "stepped down" in (other_shell.home / "logs/head.log").read_text())
        status = shell.runtime("status")
        assert ((refusal := scrape()).status_code, "cannot use Postgres" in refusal.text) == (503, True)
        assert re.search("no head that leads .* cannot use Postgres", status.fails())
    finally:
        postgres.start()
    wait_until(lambda: scrape().is_success)


FOLDER_PROVIDER = """
import contextlib, pathlib
from runtime.autoscaler.providers import Instance, Provider

CLOUD = pathlib.Path(__file__).with_name("instances")

class Folder(Provider):
    def open(self, invitation):
        return contextlib.nullcontext()

    async def launch(self, node_type, key):
        (CLOUD / key).touch()

    async def terminate(self, key):
        (CLOUD / key).unlink(missing_ok=True)

    async def instances(self):
        return [Instance(each.name, "small") for each in CLOUD.iterdir()]
"""


@pytest.mark.timeout(300)
def test_stopping_both_machines_at_once_leaves_no_instance(postgres_url, shell, other_shell, tmp_path):
    (tmp_path / "cloud.py").write_text(FOLDER_PROVIDER)
    (instances := tmp_path / "instances").mkdir()
    [store], [session] = (examples("guides/standby.md", each) for each in ("toml", "console"))
    (config := tmp_path / "cluster.toml").write_text(
        f'{store}[provider]\ntype = "cloud:Folder"\n'
        "[node_types.small]\nresources = {CPU = 1}\nmin = 1\nmax = 1\n"
    )
    start = "start", *FREE_PORTS, "--cpus", "0", "--config", config
    variables = {
        "PYTHONPATH": str(tmp_path),
        "RUNTIME_TOKEN": "the-token-of-both",
        "DATABASE_URL": postgres_url,
    }
    for each, address in (shell, "ws://10.0.0.5:7420"), (other_shell, "ws://10.0.0.6:7420"):
        started = each.runtime(*start, **variables).succeeds()
        session = session.replace(address, Home(each.home).head_url())
    wait_until(lambda: shell.status()["head"]["standbys"] and list(instances.iterdir()))
    (_, shown_start), (_, shown_status) = commands_in(session)
    assert matches(shown_start, started)
    assert matches(shown_status, other_shell.runtime("status").succeeds())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.runtime("stop").succeeds(), [shell, other_shell]))
    assert list(instances.iterdir()) == []
