"""Every Linux-only call, each with its fallback for other systems."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import resource
import signal
import socket
import struct
import sys
import tempfile
import termios
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

_LINUX = sys.platform == "linux"
_ROOT = Path("/")
_ENOUGH_DESCRIPTORS = 65536 if _LINUX else 10240  # macOS refuses more, whatever its hard limit says
_PR_SET_PDEATHSIG = 1
_M_ARENA_MAX = -8
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _SEAL_SIZE, _SEAL_WRITE = 1033, 2 | 4, 8
_SO_ATTACH_FILTER = 26
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 * 1024**2
_libc = ctypes.CDLL(None, use_errno=True)

# A real-time signal leaves SIGUSR1 and SIGUSR2 to the user's code.
STACK_DUMP_SIGNAL: int = signal.SIGRTMIN + 7 if _LINUX else signal.SIGUSR2


def usable_cpus() -> float:
    """Return how many CPUs this process may run on, or its cgroups' quota if that is less."""
    cpus: float = len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit() and period.isdigit():
                cpus = min(cpus, int(quota) / int(period))
    return cpus


def usable_memory() -> int:
    """Return the machine's memory in bytes, or this process's cgroup limit if that is less."""
    files = (group / name for group in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(word) for word in _words(*files) if word.isdigit())])


def memory_levels() -> list[tuple[int, int]]:
    """Return (used, total) bytes for the machine, and for each of our cgroups that has a lower limit.

    Cached files do not count, as the kernel drops them before it kills anything.
    """
    if not _LINUX:
        import psutil

        machine = psutil.virtual_memory()
        return [(machine.total - machine.available, machine.total)]
    kibibytes = _counters(_ROOT / "proc/meminfo")
    total = 1024 * kibibytes.get("MemTotal", 0)
    levels = [(total - 1024 * kibibytes["MemAvailable"], total)] if "MemAvailable" in kibibytes else []
    for group in _cgroups("memory"):
        for usage, limit, prefix in ("current", "max", ""), ("usage_in_bytes", "limit_in_bytes", "total_"):
            match _words(group / f"memory.{limit}", group / f"memory.{usage}"):
                case [size, used] if size.isdigit() and 0 < int(size) < total:
                    counters = _counters(group / "memory.stat")
                    cached = sum(counters.get(f"{prefix}{each}_file", 0) for each in ("active", "inactive"))
                    levels.append((int(used) - cached, int(size)))
    return levels


def oom_kills_whole_group() -> bool:
    """Whether the kernel, out of memory, kills all of our cgroup, as Kubernetes has it do."""
    return "1" in _words(*(group / "memory.oom.group" for group in _cgroups("memory")))


def memory_of_groups(groups: Collection[int]) -> Counter[int]:
    """Return the resident bytes of each process group, not counting mapped files and shared memory."""
    import psutil

    held: Counter[int] = Counter()
    for pid in psutil.pids() if groups else ():
        with contextlib.suppress(OSError, psutil.Error):  # it has just ended
            if (group := os.getpgid(pid)) in groups:
                memory = psutil.Process(pid).memory_info()
                held[group] += memory.rss - getattr(memory, "shared", 0)
    return held


def nvidia_gpu_count() -> int:
    """Count the GPUs that have a device file. In a container, /proc also lists the host's other GPUs."""
    words = " ".join(_words(*_ROOT.glob("proc/driver/nvidia/gpus/*/information")))
    return sum((_ROOT / f"dev/nvidia{minor}").exists() for minor in re.findall(r"Device Minor: (\d+)", words))


def raise_descriptor_limit() -> None:
    """Allow more open files. The usual 1,024 would stop a node at 200 workers, and a head at 1,000 peers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def return_free_memory() -> None:
    """Make glibc return freed memory. By itself it keeps any that lies below memory which is in use."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def share_one_heap() -> None:
    """Stop glibc from giving each thread a heap of its own, which `return_free_memory` cannot shrink."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Make glibc keep some freed memory for reuse. By itself it keeps only twice the largest freed block."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 2)
        _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def set_process_name(name: str) -> None:
    """Set what `top` and `ps -o comm` show, cut to 15 bytes. Call it from the main thread."""
    _prctl(_PR_SET_NAME, ctypes.c_char_p(name.encode(errors="replace")))


def die_with_parent() -> None:
    """Have the kernel SIGKILL this process when the *thread* that forked it ends."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies. Not inherited by children."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def open_anonymous_file(size: int = 0) -> int:
    """Return the descriptor of a new file of `size` zero bytes, which has no name in any folder."""
    if _LINUX and hasattr(os, "memfd_create"):  # builds against an old C library lack it
        fd = os.memfd_create("trio-actors")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def open_memory_file(name: str) -> int:
    """Return the descriptor of a new, empty file in memory. The size of /dev/shm does not limit it."""
    if not hasattr(_libc, "memfd_create"):
        return open_anonymous_file()
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def seal_memory_file(fd: int, *, may_write: bool) -> None:
    """Forbid changes. A process that had mapped the file would die of SIGBUS if it shrank."""
    if hasattr(_libc, "memfd_create"):
        fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SIZE if may_write else _SEAL_SIZE | _SEAL_WRITE)


def reopen_memory_file(pid: int, fd: int, name: str) -> int | None:
    """Open another process's memory file. Return None if it is in another container or account."""
    path = f"/proc/{pid:d}/fd/{fd:d}"
    with contextlib.suppress(OSError):
        if os.readlink(path).startswith(f"/memfd:{name} "):
            return os.open(path, os.O_RDONLY)
    return None


def remove_leftovers_of(pid: int) -> None:
    """Remove the file that LLVM's and Intel's OpenMP keep for a process, and remove only at a normal exit."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def child_pids() -> list[int]:
    """List the children of this single-threaded process, including adopted ones."""
    try:
        listing = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    except FileNotFoundError:
        import psutil

        return [child.pid for child in psutil.Process().children()]
    return [int(pid) for pid in listing.split()]


def process_start(pid: int) -> str | None:
    """Return a stamp that differs between processes with the same pid, or None for a dead one or a zombie."""
    if not _LINUX:
        import psutil

        try:
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else repr(process.create_time())
        except psutil.Error:
            return None
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    # Ticks since boot, unlike a date, stay the same when someone sets the clock.
    fields = stat.rpartition(b")")[2].decode().split()
    state, start_ticks = fields[0], fields[19]
    return None if state in ("Z", "X") else f"{_boot_id()}+{start_ticks}"


def is_of_this_boot(stamp: str) -> bool:
    """Whether a stamp from `process_start` was made under the running kernel, as far as that is known."""
    boot, plus, _ = stamp.rpartition("+")
    return not plus or boot == _boot_id()


@functools.cache
def pid_namespace() -> str:
    """Return what tells this container's pids from those of others under the same kernel."""
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


@functools.cache
def machine_name() -> str:
    """Return a file name that stands for this machine, and that stays the same after a reboot."""
    host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
    # Many machines are called localhost. The id itself is meant to stay private.
    return f"{host}-{zlib.crc32(os.fsencode(_read(_ROOT / 'etc/machine-id'))):08x}"


def oom_kill_count() -> int:
    """Count the kernel's out-of-memory kills, in our cgroup or else on the machine. Return 0 if unknown."""
    for path in _oom_counter_files():
        if (count := _counters(path).get("oom_kill")) is not None:
            return count
    return 0


@functools.cache
def _oom_counter_files() -> list[Path]:
    names = "memory.events", "memory.oom_control"
    return [*(group / name for group in _cgroups("memory") for name in names), _ROOT / "proc/vmstat"]


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the v1 and v2 folders of our cgroup and of its ancestors, whose limits also apply.

    Some may not exist, because a container can be told the path that its cgroup has on the host.
    """
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        if (not controllers or controller in controllers.split(",")) and ".." not in group.parts:
            top = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (top / each for each in (group, *group.parents))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _read(path), re.MULTILINE)}


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _read(path).split()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


@functools.cache
def _boot_id() -> str:
    return _read(Path("/proc/sys/kernel/random/boot_id")).strip()


def _prctl(option: int, argument: ctypes.c_ulong | ctypes.c_char_p) -> None:
    """Call prctl(2). On other systems do nothing, and leave it to process groups to end descendants."""
    unused = ctypes.c_ulong(0)
    if _LINUX and _libc.prctl(option, argument, unused, unused, unused) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"prctl({option}): {os.strerror(code)}")


def variables_at_start() -> dict[str, str]:
    """Return the environment that this process was started with."""
    if not _LINUX:
        import psutil

        return psutil.Process().environ()
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(each).partition("=") for each in file.read().split(b"\0")]
    return {name: value for name, _, value in entries}


def unsent_bytes(fd: int) -> int:
    """Return how much of what was written to a socket its peer has yet to take, or 0 if that is unknown."""
    try:
        return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except (OSError, ValueError):
        return 0


def ignore_new_connections(listener: socket.socket) -> None:
    """Drop each SYN, so that a listener can accept what it has already let in, and then close.

    Closing resets the connections in its queue, whose clients may have sent requests that they cannot repeat.
    """
    if _LINUX:
        # Classic BPF: load TCP's flags, drop the packet if SYN is set, and otherwise keep all of it.
        steps = (0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF)
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
        with contextlib.suppress(OSError):  # Some sandboxes have no socket filters.
            program = struct.pack("HP", len(steps), ctypes.addressof(code))
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def stop_listening(fd: int) -> None:
    """Refuse connections from now on, though other processes hold the listening socket too."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as listener:
        listener.shutdown(socket.SHUT_RD)


def share_port(fd: int) -> socket.socket:
    """Open another listener on the port of `fd`. The kernel gives each new connection to one of them."""
    if not _LINUX:
        raise OSError("only Linux spreads a port's connections over several listeners")
    with socket.socket(fileno=os.dup(fd)) as first:
        # The first was bound without this option, so that a port in use by another node was refused.
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return socket.create_server(first.getsockname(), family=first.family, backlog=4096, reuse_port=True)
