"""Memory that the kernel holds for a workload counts toward its limit. No workload here takes over 200M."""

import errno
import platform
import re

import pytest

from kernels.test_kernel import REAL_COPY, SLOW_START
from support.command import ending, printed
from support.hosts import FILTERED
from support.needs import alone_if_in
from support.syscalls import NUMBER, Call, answering

PRELUDE = """
import contextlib, ctypes, fcntl, mmap, os, resource, socket, threading, time
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
MEGABYTE = 1 << 20
block = b'x' * MEGABYTE
held = []

def check(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), 'refused')
    return result

def fill(descriptor):
    os.set_blocking(descriptor, False)
    total = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            total += os.write(descriptor, block[:32768])
    return total

def full_pipe():
    reader, writer = os.pipe()
    size = fill(writer)
    os.close(writer)
    return reader, size

def full_pair():
    pair = socket.socketpair()
    held.append(pair)
    return fill(pair[0].fileno())

def touch_and_drop(mapping):
    for offset in range(0, len(mapping), MEGABYTE):
        mapping.write(block)
        mapping.madvise(mmap.MADV_DONTNEED, offset, MEGABYTE)
    held.append(mapping)
    return len(mapping)
"""

# Each is the body of a function that takes some memory and returns how much.
STEPS = {
    "pipes": "return full_pipe()[1]",
    "enlarged-pipes": """
    reader, writer = os.pipe()
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, MEGABYTE)
    return fill(writer)""",
    "fifos": """
    os.mkfifo('fifo')
    descriptor = os.open('fifo', os.O_RDWR)
    os.unlink('fifo')
    return fill(descriptor)""",
    "socket-pairs": "return full_pair()",
    "enlarged-sockets-with-closed-senders": """
    sender, receiver = socket.socketpair()
    held.append(receiver)
    with sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MEGABYTE)
        return fill(sender.fileno())""",
    "descriptors-in-flight": """
    pairs = [socket.socketpair() for _ in range(20)]
    size = sum(fill(sender.fileno()) for sender, _ in pairs)
    held.append(socket.socketpair())
    socket.send_fds(held[-1][0], [b'x'], [end.fileno() for pair in pairs for end in pair])
    return size""",
    "undumpable": "libc.prctl(4, 0, 0, 0, 0); return full_pair()",
    "threads-own-table": """
    def hold():
        libc.unshare(0x400)
        sizes.append(sum(full_pair() for _ in range(40)))
        time.sleep(30)
    sizes = []
    thread = threading.Thread(target=hold, daemon=True)
    thread.start()
    while not sizes and thread.is_alive():
        time.sleep(0.001)
    return sizes[0]""",
    "tcp": """
    with socket.create_server(('127.0.0.1', 0)) as server:
        held.extend([socket.create_connection(server.getsockname()), server.accept()])
    return fill(held[-2].fileno())""",
    "udp": """
    receiver = socket.socket(type=socket.SOCK_DGRAM)
    receiver.bind(('127.0.0.1', 0))
    held.append(receiver)
    return sum(receiver.sendto(block[:60000], receiver.getsockname()) for _ in range(3))""",
    "message-queues": """
    queue = check(libc.msgget(0, 0o600))
    for _ in range(2):
        check(libc.msgsnd(queue, block, 8192, 0))
    return 16384""",
    "dropped-shared-mapping": "return touch_and_drop(mmap.mmap(-1, 160 * MEGABYTE))",
    "dropped-dev-zero": "return touch_and_drop(mmap.mmap(os.open('/dev/zero', os.O_RDWR), 8 * MEGABYTE))",
    "toucher-has-exited": """
    held.append(mmap.mmap(-1, 8 * MEGABYTE))
    if os.fork() == 0:
        held[-1].write(block * 8)
        os._exit(0)
    os.wait()
    return 8 * MEGABYTE""",
    "partly-unmapped": """
    start = libc.mmap(None, ctypes.c_size_t(MEGABYTE), 3, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, None)
    ctypes.memset(start, 1, MEGABYTE)
    check(libc.munmap(ctypes.c_void_p(start + mmap.PAGESIZE), ctypes.c_size_t(MEGABYTE - mmap.PAGESIZE)))
    return MEGABYTE""",
}
# Without a cgroup, these are inferred from the host's total of shared memory.
INFERRED = {"dropped-shared-mapping", "dropped-dev-zero", "toucher-has-exited", "partly-unmapped"}
NEEDS = {"tcp": "loopback", "udp": "loopback", "message-queues": "private_tmp"}


def holding(kind: str, megabytes: int, seconds: float) -> str:
    return f"""{PRELUDE}
def step():
    {STEPS[kind].strip()}
total = 0
while total < {megabytes} * MEGABYTE:
    total += step()
time.sleep({seconds})
print('held')
"""


@pytest.fixture(autouse=True)
def _only_on_the_hosts_kernel(backend: str) -> None:
    if backend not in ("native", "landlock"):
        pytest.skip("an engine's own cgroup holds the limit")


@pytest.mark.parametrize("kind", alone_if_in(INFERRED, STEPS))
def test_kernel_memory_over_the_limit_is_stopped(box, backend, uses, kind):
    if kind in NEEDS:
        uses(NEEDS[kind])
    result = box.python(holding(kind, 160, seconds=10), "--memory", "64M")
    if backend == "landlock" and kind in ("udp", "message-queues"):
        # It refuses the first call, so no memory can be held this way.
        assert re.search(r"Errno (13|38)\]", result["stderr"]), result
        return
    # cgroup v2 makes the calls wait or fail, and so does the limit on open files.
    assert result["outcome"] == "out_of_memory" or "OSError" in result["stderr"], result
    assert printed(box.python(holding(kind, 32, seconds=0.2), "--memory", "512M")) == "held"


def test_posix_message_queues_are_bounded(box, uses):
    uses("private_tmp")
    source = f"""{PRELUDE}
count = 0
while count < 2000 and libc.mq_open(b'/%d' % count, os.O_CREAT | os.O_RDWR, 0o600, None) != -1:
    count += 1
print(count)
"""
    # RLIMIT_MSGQUEUE bounds them.
    queue_bytes = 10 * 8192
    assert int(printed(box.python(source, "--memory", "64M"))) * queue_bytes < 1 << 20


def test_idle_pipes_and_sockets_cost_little(box):
    source = f"""{PRELUDE}
held = [os.pipe() for _ in range(600)] + [socket.socketpair() for _ in range(300)]
time.sleep(0.5)
print('held')
"""
    assert printed(box.python(source, "--memory", "48M")) == "held"


def test_a_server_with_hundreds_of_connections_fits(box, uses):
    uses("loopback")
    source = f"""{PRELUDE}
import asyncio

async def echo(reader, writer):
    while line := await reader.readline():
        writer.write(line)

async def main():
    server = await asyncio.start_server(echo, '127.0.0.1', 0)
    clients = [await asyncio.open_connection(*server.sockets[0].getsockname()) for _ in range(500)]
    for reader, writer in clients * 10:
        writer.write(b'hello\\n')
        assert await reader.readline() == b'hello\\n'
    print(len(clients), flush=True)
    os._exit(0)

asyncio.run(main())
"""
    assert printed(box.python(source, "--memory", "64M")) == "500"


@pytest.mark.alone
def test_shared_memory_that_is_untouched_or_released_is_free(box):
    source = f"""{PRELUDE}
for _ in range(20):
    touch_and_drop(mmap.mmap(-1, 8 * MEGABYTE))
    held.pop().close()
untouched = mmap.mmap(-1, 1 << 30)
untouched[0] = 1
time.sleep(0.3)
print('held')
"""
    assert printed(box.python(source, "--memory", "64M")) == "held"


def test_a_vfork_child_is_told_from_a_copy_where_kcmp_is_denied(box, place, monkeypatch):
    monkeypatch.setitem(NUMBER, "kcmp", {"x86_64": 312, "aarch64": 272}[platform.machine()])
    denied = FILTERED if place[0] == "landlock" else {}
    box = box.under(answering(denied | {Call("kcmp"): errno.EPERM}))
    assert ending(box.python(SLOW_START, "--memory", "128M")) == ("exited", 0)
    assert box.python(REAL_COPY, "--memory", "128M")["outcome"] == "out_of_memory"
