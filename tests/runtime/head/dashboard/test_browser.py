"""The page, in a real browser. What the callers counted and timed themselves is the oracle."""

import errno
import json
import os
import re
import resource
import signal
import ssl
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import httpx
import pytest
import trio
from google.protobuf.wrappers_pb2 import StringValue

import actors
import runtime
from actors.testing import check_process_leaks
from runtime.base._home import Home
from runtime.client._jobs import submit
from runtime.model._needs import Needs
from runtime.services._observing import DashboardService
from tests.certificates import issue
from tests.clusters import eventually, ingress_pids, open_rig, sigkill
from tests.e2e.shell import FREE_PORTS, open_shell
from tests.e2e.under_tls import Service
from tests.runtime.cast import Counter
from tests.runtime.head.dashboard.browser import Page, open_browser
from tests.runtime.head.dashboard.cast import Model, Room
from tests.runtime.ingress.support import async_client_for

pytestmark = pytest.mark.timeout(400)  # A busy machine takes long to start a browser.

MARKUP = "<img src=x id=injected onerror=alert(1)>&amp;\"'"
TAB, ENTER = "\ue004", "\ue007"
PAGES = "overview", "deployments", "keys", "actors", "nodes", "jobs", "logs", "events"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The browser starts processes as it goes, so there is one leak check for the whole file."""
    with check_process_leaks(), open_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield Page(browser)


async def sign_in(page, cluster):
    link = await DashboardService.at(cluster._session.endpoint, cluster._session.head).admit("127.0.0.1")
    await page.open(f"{link.url}/#ticket={link.ticket}")
    await page.see("Needs attention")
    assert link.ticket not in await page.run("return location.href")


def card(name):
    return f"article[data-key={json.dumps(name)}]"


def problem(subject):
    return f".troubles [data-key$={json.dumps(f' {subject}')}]"


async def together(count, call):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(call)


async def test_a_day_on_call(page, tmp_path):
    """The steps share a cluster of two nodes, and each leaves its mess for the later ones."""
    async with (
        open_rig(tmp_path / "home", {"CPU": 4, "left": 2}, {"CPU": 4}) as rig,
        rig.connect() as cluster,
    ):
        await a_quiet_cluster_is_healthy_only_on_new_data(page, cluster)
        model = await failures_are_counted_and_lead_to_their_evidence(page, cluster)
        await a_blocked_replica_is_so_on_every_page(page, cluster, model, tmp_path / "flag")
        await a_crash_stays_in_sight_among_failed_jobs(page, cluster)
        await a_failed_build_and_a_dead_ingress_are_one_problem_each(page, cluster, tmp_path)
        await a_canary_a_reservation_and_a_shared_value_are_shown(page, cluster)
        await page.see("No value is shared.", "There are no reservations.")
        await keys_and_timers_are_shown(page, cluster)
        await a_node_that_is_set_aside_says_why(page, cluster)
        await every_page_fits_and_works_by_keyboard(page)
        complaints = [each["message"] for each in page.browser.get_log("browser")]
        assert [each for each in complaints if "job_output?id=nothing" not in each] == []

        await page.run("localStorage.clear(); location.reload()")
        assert MARKUP not in await page.see("Run `runtime dashboard` to sign in.")
        await page.open("about:blank")


async def a_quiet_cluster_is_healthy_only_on_new_data(page, cluster):
    script = "test -e $0 && echo 'all done' || { touch $0; exit 1; }"
    flag = Home.default().path.with_name("tried")
    retried = await submit(cluster._session, ("sh", "-c", script, str(flag)), needs=Needs(), retries=1)
    await sign_in(page, cluster)
    await page.see(f"Job {retried} succeeded.", "will be run again", "Healthy", "Nothing is failing or stuck")
    await page.run("document.querySelector('[name=pause]').click()")
    assert "Nothing is failing" not in await page.see("Paused")
    await page.run("document.querySelector('[name=pause]').click()")

    verdicts = """const { verdict } = await import('/health.js');
        const well = { cluster: { troubles: [], sample: {} }, age: 0 };
        return arguments[0].map((each) => verdict({ ...well, ...each })[1]);"""
    cases = [
        {},
        {"age": 6000},
        {"age": -1},
        {"cluster": {"troubles": [], "sample": None}},
        {"hasProblem": True},
    ]
    assert await page.run(verdicts, cases) == ["Healthy", *["Checking…"] * 3, "Not connected"]


async def failures_are_counted_and_lead_to_their_evidence(page, cluster):
    model = await cluster.deploy(Model, name="m", route="/m", request_timeout=1)
    await page.open("about:blank")
    statuses = defaultdict(int)

    async def send(path, **body):
        statuses[(await http.post(path, json=body)).status_code] += 1

    async with async_client_for(f"{cluster.http_url}/m") as http:
        await together(20, lambda: send("/404"))
        await together(25, lambda: send("/503"))
        await together(10, lambda: send("/predict", then="hang"))
    with suppress(ValueError):
        await model.predict("raise")
    await together(4, model.predict)
    await model.chatter(3000)
    failed = statuses[503] + statuses[504] + 1
    await sign_in(page, cluster)
    await page.see(f"m is failing {failed / 61:.1%} of its requests", f"{failed} of 61", within=problem("m"))
    await page.see("failing", "Requests 61 ", within=card("m"))
    await page.see("1 problem", within=".verdict")
    points = await page.run("return (await (await import('/session.js')).ask('cluster?charts=1')).history.m")
    totals = [round(sum(each[rate] * each["seconds"] for each in points)) for rate in ("rate", "error_rate")]
    assert totals == [61, failed]
    assert await page.run("return document.querySelector('path.error').getBBox().height") > 10

    await page.follow("failed requests", problem("m"))
    shown = await page.see(f"All {failed - 1} server errors of m")
    assert (shown.count("status=503"), shown.count("status=504")) == (statuses[503], statuses[504])
    await page.go("overview")
    await page.see("Needs attention")
    await page.follow("logs", problem("m"))
    await page.see("ValueError: the model is confused", within=".log")
    assert await page.is_in_sight(".mark")
    await page.follow("Show the latest lines")
    assert "needle" not in await page.see("Only the last 500 lines", "line 2999")
    await page.run("document.querySelector('[name=filter]').focus()")
    await page.press("NEEDLE")
    await page.see("All 3 matches", *(f"line {n}: needle" for n in range(7, 3000, 1000)))
    return model


async def a_blocked_replica_is_so_on_every_page(page, cluster, model, flag):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(model.block_until, flag)
        for place, within in ("overview", card("m")), ("deployments", "td .badge"), ("actors", ".tree"):
            await page.go(place)
            assert "ready" not in await page.see("not answering", within=within)
        await page.go("deployments")
        await page.see("At replicas 0 or more", within=card("m"))

        async def is_degraded():
            [status] = (await cluster.status()).deployments
            return status.state == "degraded" and "is not answering" in status.note

        await eventually(is_degraded)
        flag.touch()


async def a_crash_stays_in_sight_among_failed_jobs(page, cluster):
    command = "sh", "-c", f"echo 'job {MARKUP[:-2]}'; exit 2"
    jobs = [await submit(cluster._session, command, needs=Needs()) for _ in range(3)]
    counter = await cluster.spawn(Counter, name=MARKUP, restart="permanent")
    await counter.say(f"</div><script>alert(2)</script>{MARKUP}\x1b[2J")
    with pytest.raises(actors.ActorDied):
        await counter.exit(3)
    await page.go("overview")
    await page.see("3 jobs failed", f"Counter({MARKUP}) (incarnation 1) died: process exited with code 3")
    await page.follow("logs", problem(f"Counter({MARKUP})"))
    await page.see(f"</div><script>alert(2)</script>{MARKUP}\\x1b[2J", "--- incarnation 1 died")
    await page.go("actors")
    await page.see(f"Counter({MARKUP})", "↻ 1", "process exited with code 3")

    await page.resize(390, 400)
    await page.go("jobs")
    await page.see("""sh -c 'echo '"'"'job <img""")
    await page.run("scrollTo(0, document.body.scrollHeight)")
    await page.follow(jobs[0])
    await page.see(f"job {MARKUP[:-2]}", within=".log")
    assert await page.is_in_sight(".log")
    await page.resize(1280)
    await page.go("jobs?id=nothing")
    assert "Not connected" not in await page.see("there is no job 'nothing'", jobs[0])


async def a_failed_build_and_a_dead_ingress_are_one_problem_each(page, cluster, folder):
    (requirements := folder / "requirements.txt").write_text("--no-index\nnot-there\n")
    with pytest.raises(actors.ActorError, match="not-there"):
        await cluster.deploy(Counter, name="unbuilt", env=runtime.Env(pip=requirements))
    sigkill((await ingress_pids(cluster))[0])
    await page.go("overview")
    await page.see("Ingress died", "signal 9", within=problem("Ingress"))
    await page.see("not-there", within=problem("unbuilt"))
    assert await page.see(within=f"{problem('unbuilt')} a") == "events"
    await page.follow("events", problem("unbuilt"))
    await page.see("Only those about unbuilt", "failed to roll out", "not-there")


async def a_canary_a_reservation_and_a_shared_value_are_shown(page, cluster):
    await cluster.deploy(Model, name="c")
    model = await cluster.deploy(Model, 0.001, name="c", canary=0.25)
    await together(40, model.predict)
    async with (
        cluster.reserve([{"left": 2}]) as [slot],
        cluster.share(os.urandom(2**20)) as shared,
        (await cluster.spawn(Model, name="hog", slot=slot)).keep(shared) as sizes,
        actors.open_background() as nursery,
    ):
        await anext(aiter(sizes))
        nursery.start_soon(lambda: cluster.deploy(Model, name="late", replicas=2, resources={"left": 1}))
        await page.go("overview")
        await page.see(
            "has 0 of 2 replicas",
            "each wait for 1 left",
            "held by a slot of Reservation",
            within=problem("late"),
        )
        await page.see("Requests 40", within=f"{card('c')} .groups")
        status = await cluster.status()
        [canaried] = [each for each in status.deployments if each.name == "c"]
        for role, version, share in (
            ("Current", canaried.version, 75),
            ("Canary", canaried.canary_version, 25),
        ):
            served = canaried.requests_by_version[version].ok
            await page.see(
                version, f"{share}% of the traffic", f"Requests {served} ", within=f"[data-key={role}]"
            )

        await page.follow("waiting work", problem("late"))
        [node] = status.reservations[0].nodes
        await page.see(f"{status.head.address} leads", "late(", f"held spread 2 left on {node}: Model(hog)")
        await page.see(f"1 MiB a script {node}")


async def keys_and_timers_are_shown(page, cluster):
    rooms = await cluster.deploy(Room, name=f"rooms {MARKUP}")
    for key in "lobby", MARKUP:
        await runtime.with_key(rooms, key).say()
    await page.go("keys")
    await page.see("In memory 2 Timers 2 Posts 0", "lobby", MARKUP)
    await page.follow(MARKUP)
    await page.see(f"Key {MARKUP}", "timer idle expire in ")


async def a_node_that_is_set_aside_says_why(page, cluster):
    [ill] = [each for each in (await cluster.status()).nodes if "left" in each.resources]
    resource.prlimit(ill.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    async with actors.open_background() as nursery:
        nursery.start_soon(lambda: cluster.deploy(Counter, name="spread", replicas=2))
        await page.go("overview")
        await page.see(f"Node {ill.id} is set aside", os.strerror(errno.EFBIG), within=problem(ill.id))
    await page.go("nodes")
    assert "alive" not in await page.see("set aside", within=f"tr[data-key='{ill.id}']")


async def every_page_fits_and_works_by_keyboard(page):
    """Tab reaches each control that is shown, in order, and marks it."""
    watch = """const selector = 'a, button, input, summary, [tabindex="0"]';
        window.shown = () => [...document.querySelectorAll(selector)]
            .filter((each) => each.checkVisibility() && each.getClientRects().length);
        window.controls = shown();
        window.reached = new Set();
        window.note ??= ({ target }) =>
            getComputedStyle(target).outlineStyle != 'none' && reached.add(target);
        addEventListener('focusin', note);
        controls[0].blur();
        controls[0].focus({ focusVisible: true });
        return controls.length"""
    missed = """const now = shown();
        const isSame = now.length == controls.length && now.every((each, n) => each == controls[n]);
        return isSame ? controls.filter((each) => !reached.has(each)).map(String) : null"""

    async def tab_through():
        """Even a paused page fetches once when it is opened, and the answer may add controls."""
        for _ in range(5):
            await page.press(*[TAB] * (await page.run(watch) - 1))
            if (unreached := await page.run(missed)) is not None:
                return unreached
        pytest.fail("the paused page keeps changing")

    await page.run("document.querySelector('[name=pause]').focus()")
    await page.press(ENTER)
    await page.see("Paused")
    for number, name in enumerate(PAGES):
        await page.run("document.querySelector('.skip').focus()")
        await page.press(*[TAB] * (number + 1), ENTER)
        await page.see(name.title(), within="nav [aria-current]")
        await eventually(lambda: page.run("return !document.body.innerText.includes('Loading…')"))
        for width in 390, 1280:
            await page.resize(width)
            overflow = "return document.documentElement.scrollWidth - document.documentElement.clientWidth"
            assert (name, width, await page.run(overflow)) == (name, width, 0)
        wrapped = (
            "[...document.querySelectorAll('td code')].filter((each) => each.getClientRects().length > 1)"
        )
        assert name != "nodes" or await page.run(f"return {wrapped}.length") == 0
        assert (name, await tab_through()) == (name, [])
        assert await page.run("return document.getElementById('injected')") is None

    # Skip to the events, filter them, and keep the focus while the page is drawn again.
    await page.run("document.querySelector('.skip').focus()")
    await page.press(ENTER, TAB, "code 3", TAB, " ")
    await eventually(lambda: page.run("return document.querySelectorAll('.events li').length == 1"))
    assert await page.run("return document.activeElement.name") == "only"
    await page.press(
        TAB, *[TAB] * await page.run("return document.querySelectorAll('summary').length"), ENTER
    )
    await page.see("--- incarnation 1 died", within=".log")


GRPC_CLIENT = """
import concurrent.futures, json, pathlib, sys, time, grpc

def call(body):
    began = time.perf_counter()
    return shout.future(body, timeout=60).code().name, time.perf_counter() - began

credentials = grpc.ssl_channel_credentials(pathlib.Path(sys.argv[2]).read_bytes())
with grpc.secure_channel(sys.argv[1], credentials, [("grpc.enable_http_proxy", 0)]) as channel:
    shout = channel.unary_unary("/test.Service/Shout")
    with concurrent.futures.ThreadPoolExecutor(7) as threads:
        print(json.dumps([*map(call, [b"\\xff"] * 2), *threads.map(call, [b"\\n\\x02hi"] * 7)]))
"""


class Queue(Service):
    @runtime.endpoint
    async def wait(self, seconds: float) -> None:
        await trio.sleep(seconds)

    @runtime.grpc_method("test.Service/Shout")
    async def shout(self, text: StringValue) -> StringValue:
        await trio.sleep(1)
        return text


def percentiles(latencies):
    """The p50 and the p99 of an odd number of latencies, which is below 100."""
    return statistics.median(latencies), max(latencies)


@pytest.fixture
def machines(tmp_path, postgres_url):
    """Two machines under TLS, each with a head and a node. The first one's head leads."""
    files = issue(tmp_path)
    (config := tmp_path / "cluster.toml").write_text(f'[store]\nurl = "{postgres_url}"\n')
    start = "start", *FREE_PORTS, "--cpus", "1", "--config", config, *files.options
    with open_shell(tmp_path / "first") as first, open_shell(tmp_path / "second") as second:
        for each in first, second:
            each.runtime(*start, RUNTIME_TOKEN="the-token-of-both").succeeds()
        homes = [Home(each.home) for each in (first, second)]
        pids = [daemon.pid for home in homes for daemon in home.running("head")]
        yield files, [home.head_url() for home in homes], pids


async def test_the_counts_are_the_callers_through_a_restart_and_a_takeover(page, machines):
    files, heads, pids = machines
    trust = ssl.create_default_context(cafile=files.ca)
    seen = {"Handles": [0, 0, 0], "HTTP": [0, 0, 0], "gRPC": [0, 0, 0]}
    latencies = defaultdict(list)

    async def wait():
        began = time.perf_counter()
        await handle.wait(0.3)
        latencies["Handles"].append(time.perf_counter() - began)
        seen["Handles"][0] += 1

    async def wait_over_http():
        began = time.perf_counter()
        (await http.post(f"{status.http_url}/q/wait", json={"seconds": 1})).raise_for_status()
        latencies["HTTP"].append(time.perf_counter() - began)
        seen["HTTP"][0] += 1

    async def send_some():
        for node in status.nodes:
            for body in {"text": "hi"}, {"text": 5}:
                answer = await http.post(f"{node.http_url}/q/echo", json=body)
                seen["HTTP"][max(0, answer.status_code // 100 - 3)] += 1
        await handle.echo("hi")
        seen["Handles"][0] += 1

    async def keep_sending():
        while not enough.is_set():
            await send_some()
            await trio.sleep(0.3)

    async def answers(url):
        with suppress(httpx.TransportError):
            return (await http.get(url)).is_success

    async def see_the_callers_counts():
        rows = {"All": [sum(each) for each in zip(*seen.values(), strict=True)], **seen}
        await page.see(
            *(f"{name} {' '.join(map(str, row))} " for name, row in rows.items()), within=card("q")
        )

    async with (
        runtime.connect(heads[0], token="the-token-of-both", tls=runtime.TlsFiles(files.ca)) as cluster,
        httpx.AsyncClient(verify=trust, trust_env=False, timeout=60) as http,
    ):
        handle = await cluster.deploy(Queue, name="q", route="/q", grpc=True, replicas=2, max_ongoing=1)
        status = await cluster.status()
        await sign_in(page, cluster)
        await page.go("deployments")
        await together(21, wait)
        shown = await page.see("Requests 21 ", within=".groups")
        for name, expected in zip(("p50", "p99"), percentiles(latencies["Handles"]), strict=True):
            assert float(re.search(rf"{name} ([\d.]+) s", shown)[1]) == pytest.approx(expected, rel=0.05)

        command = sys.executable, "-c", GRPC_CLIENT, status.grpc_address, files.ca
        calls = json.loads((await trio.run_process(command, capture_stdout=True)).stdout)
        codes, latencies["gRPC"] = zip(*calls, strict=True)
        seen["gRPC"] = [codes.count("OK"), codes.count("INVALID_ARGUMENT"), 0]
        await together(7, lambda: http.get(f"{status.http_url}/nothing"))  # The handshakes are not timed.
        await together(7, wait_over_http)
        await see_the_callers_counts()
        table = await page.see(within=card("q"))
        # Half or more of each latency is spent in the queue. The ingress cannot see the client's own delays.
        for protocol, least in ("Handles", 0.95), ("HTTP", 0.85), ("gRPC", 0.85):
            row = re.search(rf"{protocol} \d+ \d+ \d+ ([\d.]+) s ([\d.]+) s", table)
            for shown, expected in zip(row.groups(), percentiles(latencies[protocol]), strict=True):
                assert least <= float(shown) / expected <= 1.03, (protocol, shown, expected)

        await send_some()
        await see_the_callers_counts()

        # The first head freezes in the middle of the traffic, and the second takes over.
        first_page, enough = await page.run("return location.origin"), trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_sending)
            # The second is frozen at first too, so that the page has nowhere to go while we look at it.
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            try:
                await page.see("The head is not answering.", "Not connected", "Since the first deploy")
                await page.go("nodes")
                await page.see(f"{heads[0]} leads It serves this page", f"{heads[1]} stands by")
                await page.go("logs?of=q")
                await page.see("This cannot be fetched until the head answers.")
                await page.go("nodes")
                os.kill(pids[1], signal.SIGCONT)
                await page.see(f"{heads[1]} leads It serves this page")
            finally:
                for pid in pids:
                    os.kill(pid, signal.SIGCONT)
            enough.set()
        address = await page.run("return location.href")
        assert address.startswith("https://") and not address.startswith(first_page) and "key=" not in address
        await page.go("deployments")
        await see_the_callers_counts()

        # Both heads are killed, and are started again on the ports that they had been given.
        enough = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_sending)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            await page.go("events")
            await page.see("and has been restarted")
            enough.set()
        await page.go("deployments")
        await see_the_callers_counts()
        for dashboard in first_page, address:
            await eventually(partial(answers, dashboard))
        assert min(map(sum, seen.values())) == 9
        await page.open("about:blank")
