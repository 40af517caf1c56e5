import contextlib
import dataclasses
import json
import os
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.testing._leaks import check_process_leaks
from runtime.base import _daemon_records, _home, _platform
from runtime.base._home import Home, Listening
from runtime.base._platform import process_start
from runtime.base._settings import ConfigError

HEAD = """
import sys
from runtime.base._home import Home
home = Home(sys.argv[1])
with home.lock_head(), home.register("head", url="ws://here"):
    print(flush=True)
    input()
"""


@pytest.fixture
def home(tmp_path):
    with check_process_leaks():
        yield Home(tmp_path / "state" / "home")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_default_home(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/users/ada")
    monkeypatch.setenv("RUNTIME_HOME", "")
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert str(Home.default().path) == "/users/ada/.local/state/trio-actors"
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert str(Home.default().path) == "/state/trio-actors"
    monkeypatch.setenv("RUNTIME_HOME", "mine")
    assert Home.default().path == tmp_path / "mine"


def test_reading_creates_nothing(home):
    assert (home.read_token(), home.head_url(), home.running()) == (None, None, [])
    assert not home.path.exists()


def test_folders_are_private_and_made_on_demand(home):
    assert home.logs.is_dir()
    assert mode(home.path) == 0o700
    home.path.chmod(0o755)
    assert home.code.is_dir()
    assert mode(home.path) == 0o700
    assert home.store == home.path / "head.sqlite"


def test_a_home_that_cannot_be_made_says_what_to_set(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="set RUNTIME_HOME"):
        Home(tmp_path / "file").ensure_token()


def test_racing_callers_get_one_private_token(home):
    start = threading.Barrier(8)

    def race(_):
        start.wait()
        return home.ensure_token()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(race, range(8))) == {home.read_token()}
    [file] = home.path.iterdir()
    assert mode(file) == 0o600
    assert Home(home.path / "other").ensure_token() != home.read_token()


def test_the_head_url_is_replaced_and_its_format_checked(home):
    home.set_head_url("ws://old")
    home.set_head_url("ws://new")
    assert home.head_url() == "ws://new"
    [file] = home.path.glob("*.json")
    for content, expected in [
        ('{"version": 2}', "newer release"),
        ('{"version": 1}', "damaged"),
        ("", "damaged"),
        ("[]", "damaged"),
        ('{"version": "1", "url": "ws://new"}', "damaged"),
        ('{"version": 1, "url": null}', "damaged"),
    ]:
        file.write_text(content)
        with pytest.raises(ConfigError, match=expected):
            home.head_url()


def test_a_head_holds_its_home_until_it_is_killed(home):
    command = [sys.executable, "-c", HEAD, home.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        head.stdout.readline()
        [daemon] = home.running()
        assert (daemon.role, daemon.pid, daemon.details) == ("head", head.pid, {"url": "ws://here"})
        with pytest.raises(ConfigError, match=f"Another head .pid {head.pid}."), home.lock_head():
            pass

        dataclasses.replace(daemon, started="an earlier holder of the pid").signal(signal.SIGTERM)
        daemon.signal(signal.SIGKILL)
        assert os.waitid(os.P_PID, head.pid, os.WEXITED | os.WNOWAIT).si_status == signal.SIGKILL
        assert not daemon.is_running()
        with home.lock_head():
            assert home.running() == []
    assert not any((home.path / "daemons").iterdir())


def test_entries_that_are_damaged_or_for_a_reused_pid_are_dropped(home):
    with home.register("node", id="a"):
        [entry] = (home.path / "daemons").iterdir()
        entry.with_name("reused.json").write_text(
            json.dumps(json.loads(entry.read_text()) | {"started": process_start(os.getpid()) + "0"})
        )
        entry.with_name("damaged.json").write_text("{")
        entry.with_name("mistyped.json").write_text(
            json.dumps(json.loads(entry.read_text()) | {"pid": str(os.getpid())})
        )
        assert [daemon.details for daemon in home.running()] == [{"id": "a"}]
        assert list(entry.parent.iterdir()) == [entry]
    assert home.running() == []


@pytest.fixture
def elsewhere(monkeypatch):
    """Act for a block as another machine, container or boot. None leaves that part as it is here."""

    @contextlib.contextmanager
    def act_as(name=None, boot=None, namespace=None):
        with monkeypatch.context() as patch:
            for module, function, value in [
                (_home, "machine_name", name),
                (_daemon_records, "machine_name", name),
                (_platform, "_boot_id", boot),
                (_daemon_records, "pid_namespace", namespace),
            ]:
                if value is not None:
                    patch.setattr(module, function, lambda value=value: value)
            yield

    return act_as


@pytest.mark.parametrize(
    ("place", "is_kept_unlocked"),
    [
        ({"name": "other", "boot": "other"}, True),
        ({"name": "container", "namespace": "other"}, False),
        ({"boot": "other"}, False),
    ],
    ids=["machine", "container", "clone-or-reboot"],
)
def test_a_record_from_elsewhere_is_not_ours_and_stays_while_it_may_live(
    home, elsewhere, place, is_kept_unlocked
):
    with elsewhere(**place):
        (record := home.new_record("node")).write({})
    assert (home.running(), record.file.exists()) == ([], True)
    with elsewhere(**place):
        assert len(home.running()) == 1
    record.close()
    assert (home.running(), record.file.exists()) == ([], is_kept_unlocked)


def test_a_record_of_the_first_release_is_read_here_and_kept_elsewhere(home, elsewhere):
    record = {
        "version": 1,
        "role": "head",
        "pid": os.getpid(),
        "started": process_start(os.getpid()),
        "details": {},
    }
    (home.path / "daemons").mkdir(parents=True)
    (home.path / "daemons/head.json").write_text(json.dumps(record))
    (home.path / "head.json").write_text('{"version": 1, "url": "ws://old"}')
    with elsewhere("other", "other"):
        assert home.running() == []
    assert [each.pid for each in home.running()] == [os.getpid()]
    assert home.head_url() == home.own_head_url() == "ws://old"


def test_each_machine_has_its_own_addresses_and_locks_but_a_sqlite_store_has_one_head(home, elsewhere):
    home.set_head_url("ws://here")
    home.set_listening(Listening("here", 1))
    with home.register("head"), home.lock_head(), home.lock_head(has_sqlite=False), home.try_lock_start():
        assert home.try_lock_start() is None
        with elsewhere("other", "other"), home.lock_head(has_sqlite=False), home.try_lock_start():
            assert home.head_url() == "ws://here"
            home.set_head_url("ws://there")
            home.set_listening(Listening("there", 2))
            with pytest.raises(ConfigError, match="Another head .on "):
                home.lock_head()
        assert (home.head_url(), home.listening()) == ("ws://here", Listening("here", 1))
    assert (home.head_url(), home.own_head_url()) == ("ws://there", "ws://here")


def test_machines_that_are_gone_do_not_pile_up(home, elsewhere, monkeypatch):
    monkeypatch.setattr(_daemon_records, "_DOUBTFUL_RECORDS_KEPT", 3)
    home.set_head_url("ws://here")
    with home.register("head"):
        for number in range(30):
            with elsewhere(f"pod-{number}", f"boot-{number}"), home.try_lock_start():
                (record := home.new_record("node")).write({})
                record.close()
        assert home.head_url() == "ws://here"
        assert len(list(home.path.glob("daemons/*"))) == 4
        # Those are 16 idle ones, this one, the newest, and the four that had records when that was made.
        assert len(list(home.path.glob("machines/*"))) == 22


def test_a_token_file_that_others_could_read_is_made_private_again(tmp_path):
    token = Home(tmp_path).ensure_token()
    (file := tmp_path / "token.json").chmod(0o644)
    assert Home(tmp_path).ensure_token() == token
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_token_file_of_another_user_is_refused(tmp_path, monkeypatch):
    Home(tmp_path).ensure_token()
    if os.geteuid() == 0:
        os.chown(tmp_path / "token.json", 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ConfigError, match="belongs to another user"):
        Home(tmp_path).ensure_token()
