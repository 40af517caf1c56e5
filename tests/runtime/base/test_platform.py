import os
import subprocess
import sys

import pytest

from actors.testing._leaks import check_process_leaks
from runtime.base import _platform


@pytest.mark.skipif(sys.platform != "linux", reason="affinity and process names are Linux's")
def test_cpus_follow_affinity_and_the_name_is_set():
    code = """
import os
from runtime.base import _platform
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
_platform.set_process_name("a) long name for a process")
print(_platform.usable_cpus(), bool(_platform.process_start(os.getpid())), open("/proc/self/comm").read())
"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1 True a) long name fo"


@pytest.mark.parametrize("linux", {False, sys.platform == "linux"})
def test_native_calls_and_fallbacks_agree(monkeypatch, linux):
    monkeypatch.setattr(_platform, "_LINUX", linux)
    with check_process_leaks():
        with subprocess.Popen(["sleep", "60"]) as child:
            assert child.pid in _platform.child_pids()
            assert _platform.process_start(child.pid) == _platform.process_start(child.pid) is not None
            child.kill()
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            assert _platform.process_start(child.pid) is None
        with open(_platform.open_anonymous_file(3), "rb") as file:
            assert file.read() == bytes(3)
    assert _platform.usable_cpus() >= 1


def test_the_oom_count_comes_from_the_first_file_that_has_it(monkeypatch, tmp_path):
    (tmp_path / "events").write_text("oom 9\noom_kill_disable 0\noom_kill 3\n")
    (tmp_path / "vmstat").write_text("oom_kill 7\n")
    files = [tmp_path / name for name in ("missing", "events", "vmstat")]
    monkeypatch.setattr(_platform, "_oom_counter_files", lambda: files)
    assert _platform.oom_kill_count() == 3
