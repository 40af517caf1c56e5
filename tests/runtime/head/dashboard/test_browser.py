"""The page, in a real browser."""

import pytest
import trio

import actors
from runtime.client._jobs import submit
from runtime.model._needs import Needs
from tests.runtime.cast import Counter
from tests.runtime.head.dashboard.browser import open_browser

MARKUP = "<img src=x id=injected onerror=alert(1)>&amp;\"'"


@pytest.fixture
def browser(tmp_path, shared_cluster, no_leaks):
    with open_browser(tmp_path / "profile") as opened:
        yield opened


@pytest.mark.timeout(240)  # A busy machine takes long to start a browser.
async def test_finding_out_what_died_and_why(browser, cluster, admission):
    async def run(script, *arguments):
        return await trio.to_thread.run_sync(browser.execute_script, script, *arguments)

    async def see(*texts):
        shown = ""
        with trio.move_on_after(40):
            while not all(text in shown for text in texts):
                await trio.sleep(0.1)
                shown = await run("return document.body.innerText")
        assert all(text in shown for text in texts), shown
        assert await run("return document.getElementById('injected')") is None

    async def follow(text):
        await run("[...document.links].find((each) => each.textContent == arguments[0]).click()", text)

    await (await cluster.deploy(Counter, name=f"served {MARKUP}")).pid()
    counter = await cluster.spawn(Counter, name=MARKUP, restart="permanent", resources={"right": 1})
    await counter.say(f"</div><script>alert(2)</script>{MARKUP}\x1b[2J")
    with pytest.raises(actors.ActorDied):
        await counter.exit(3)
    await counter.pid()
    job = await submit(cluster._session, ("echo", f"job {MARKUP}"), needs=Needs())

    await trio.to_thread.run_sync(browser.get, f"{admission.url}/#ticket={admission.ticket}")
    await see(
        f"Counter({MARKUP}) (incarnation 1) died: process exited with code 3", f"served {MARKUP}", "Latency"
    )
    assert admission.ticket not in await run("return location.href")
    await follow("actors")
    await see(f"Counter({MARKUP})", "↻ 1", "process exited with code 3")
    await follow(f"Counter({MARKUP})")
    await see(f"</div><script>alert(2)</script>{MARKUP}\\x1b[2J", "--- incarnation 1 died")
    await counter.say("while it is watched")
    await see("while it is watched")
    for page, text in (
        ("events", f"Counter({MARKUP}) has restarted"),
        ("nodes", "Waiting for a place"),
        ("deployments", "Ongoing"),
        ("deployments", "All\t1\t0\t0"),
    ):
        await follow(page)
        await see(text)
    await follow("jobs")
    await see(f"echo job {MARKUP}", "succeeded")
    await follow(job)
    await see(f"Output of {job}", f"\njob {MARKUP}\n")
    assert browser.get_log("browser") == []

    await run("localStorage.clear(); location.reload()")
    await see("Run `runtime dashboard` to sign in.")
    assert MARKUP not in await run("return document.body.innerText")
