"""`runtime logs`, `runtime events` and `runtime dashboard`, against the shared cluster."""

import json
import re

import httpx
import pytest
from trio.to_thread import run_sync

import actors
import runtime.sync
from tests.e2e.shell import open_shell, wait_until
from tests.runtime.cast import Counter


@pytest.fixture
def command(tmp_path, shared_cluster, no_leaks):
    """As if on another machine."""
    variables = {"RUNTIME_ADDRESS": shared_cluster.url, "RUNTIME_TOKEN": shared_cluster.token}
    with open_shell(tmp_path / "shell") as shell:
        yield lambda *arguments, **more: shell.runtime(*arguments, **variables, **more)


async def test_following_logs_and_events(command, cluster):
    logs, events = command("logs", "-f", "chatty"), command("events", "--follow", "--json", "-n", "1")
    await run_sync(wait_until, lambda: "No log matches 'chatty' yet" in logs.errors and events.output)
    counter = await cluster.spawn(Counter, name="chatty")
    await counter.say("hi \x1b[2J")
    await actors.kill(counter)
    await run_sync(logs.wait_for, "--- incarnation 1 died: killed\n")
    await run_sync(events.wait_for, "Counter(chatty)")
    for each in logs, events:
        each.ctrl_c()
        await run_sync(each.wait)
    assert logs.succeeds().splitlines().count("hi \\x1b[2J") == 1
    numbers = [json.loads(line)["number"] for line in events.succeeds().splitlines()]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))


def test_the_heads_log_and_one_that_is_not_there(command):
    head, missing = command("logs", "head"), command("logs", "../token.json")
    assert head.succeeds().count("joined from") == 2
    assert "no log matches '../token.json'" in missing.fails()


def test_the_browser_is_given_a_ticket_and_not_the_token(command, tmp_path, shared_cluster):
    browser, seen = tmp_path / "browser", tmp_path / "seen"
    browser.write_text(f'#!/bin/sh\necho "$1$RUNTIME_TOKEN" > {seen}\n')
    browser.chmod(0o700)
    link = command("dashboard", BROWSER=str(browser)).succeeds()
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/#ticket=[\w-]+\n", link)
    assert wait_until(lambda: seen.exists() and seen.read_text()) == link
    assert shared_cluster.token not in link


async def test_a_class_finds_its_replicas(command, cluster):
    await (await cluster.deploy(Counter, name="tallies")).say("from a replica")
    await run_sync(wait_until, lambda: "from a replica" in command("logs", "Counter").succeeds())
    assert "tallies(" in await run_sync(command("inspect", "Counter").succeeds)


def test_the_token_for_metrics_does_nothing_else(command, shared_cluster):
    token = command("token", "--metrics", RUNTIME_HOME=str(shared_cluster.home.path)).succeeds().strip()
    url = re.search(r"http://[^/#\s]+", command("dashboard", "--no-browser").succeeds())[0]
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
        assert "actors_nodes" in http.get("/metrics", timeout=30).text
        assert http.get("/api/cluster").status_code == http.post("/api/key").status_code == 401
    with pytest.raises(actors.Unauthorized), runtime.sync.connect(shared_cluster.url, token=token):
        pass
