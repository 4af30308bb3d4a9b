"""Where shutfast answers a call in the kernel's place, a program gets what it gets with no sandbox."""

import json
import os
import stat
import textwrap

import pytest

from support.command import printed
from support.hosts import is_filtered
from support.needs import need
from support.syscalls import NUMBER, landlock_abi

PRELUDE = f"""
import ctypes, errno, fcntl, json, os, signal, socket, stat, struct, threading, time
from os import O_CLOEXEC, O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW, O_NONBLOCK, O_PATH, O_RDWR, O_WRONLY

NO_XDEV, NO_MAGICLINKS, NO_SYMLINKS, BENEATH, IN_ROOT = 1, 2, 4, 8, 16
NUMBER = {NUMBER}
libc = ctypes.CDLL(None, use_errno=True)
seen = {{}}

def call(name, *arguments):
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := libc.syscall(NUMBER[name], *words)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return result

def openat2(path, flags=0, mode=0, resolve=0, folder=-100, tail=b''):
    how = struct.pack('QQQ', flags, mode, resolve) + tail
    return call('openat2', folder, path.encode(), how, len(how))

def see(name, action):
    try:
        seen[name] = action()
    except OSError as error:
        seen[name] = errno.errorcode[error.errno]

def text(*arguments, **keywords):
    file = openat2(*arguments, **keywords)
    try:
        return os.read(file, 100).decode()
    finally:
        os.close(file)

def mode(file):
    return oct(os.stat(file).st_mode)
"""


def observe(shutfast, source: str, *options: object) -> dict:
    program = PRELUDE + textwrap.dedent(source) + "\nprint(json.dumps(seen))"
    return json.loads(printed(shutfast.python(program, *options)))


@pytest.fixture
def compare(box, unconfined, scratch):
    """Runs a program in a writable host folder with and without a sandbox. Returns what both saw."""

    def run(source: str, *options: object) -> dict:
        inside = observe(box, source, "--workspace", scratch.folder("inside"), *options)
        assert inside == observe(unconfined, source, "--workspace", scratch.folder("outside"))
        return inside

    return run


OPENS = """
    os.makedirs('top/sub')
    for name in 'top/file', 'beside':
        with open(name, 'w') as file:
            file.write(name)
    for target, name in ('file', 'near'), ('../beside', 'far'), ('loop', 'loop'), ('made', 'dangling'):
        os.symlink(target, 'top/' + name)
    os.symlink('/usr', 'top/absolute')
    top = os.open('top', O_PATH)
    paths = 'file near far loop missing sub/../file ../beside file/ file/x absolute/missing sub// .'
    for resolve in 0, NO_XDEV | BENEATH, NO_SYMLINKS, BENEATH, NO_MAGICLINKS:
        for flags in 0, O_NOFOLLOW, O_DIRECTORY:
            for path in [*paths.split(), '', '/usr/missing', 'x' * 300]:
                see(f'{path} {flags} {resolve}', lambda: text(path, flags, 0, resolve, top))
    see('in root', lambda: text('/sub/../file', 0, 0, IN_ROOT, top))
    see('other mount', lambda: text('/proc/uptime', 0, 0, NO_XDEV))
    see('bad folder', lambda: text('file', folder=999))
    see('unused folder', lambda: text('/dev/null', folder=999))
    see('path only', lambda: text('file', folder=openat2('top', O_PATH | O_DIRECTORY, 0, BENEATH)))

    os.umask(0o027)
    see('create', lambda: mode(openat2('new', O_CREAT | O_WRONLY, 0o666)))
    see('exclusive', lambda: openat2('top/dangling', O_CREAT | O_EXCL, 0o600))
    see('through a link', lambda: [mode(openat2('top/dangling', O_CREAT, 0o600)), mode('top/made')])
    see('unnamed', lambda: mode(openat2('top', os.O_TMPFILE | O_RDWR, 0o644)))
    see('truncate', lambda: text('beside', O_RDWR | os.O_TRUNC))
    for flags in 0, O_CLOEXEC, O_NONBLOCK, os.O_APPEND | O_WRONLY:
        file = openat2('new', flags)
        seen[f'flags {flags}'] = [os.get_inheritable(file), fcntl.fcntl(file, fcntl.F_GETFL) & ~O_NOFOLLOW]

    see('unknown flag', lambda: openat2('new', 1 << 60))
    see('unknown rule', lambda: openat2('new', resolve=1 << 20))
    see('needless mode', lambda: openat2('new', mode=0o600))
    see('longer', lambda: text('top/file', tail=bytes(8)))
    see('newer', lambda: openat2('new', tail=bytes(400) + b'x'))
    see('shorter', lambda: call('openat2', -100, b'new', bytes(24), 8))
    see('no how', lambda: call('openat2', -100, b'new', 0, 24))
    see('no path', lambda: call('openat2', -100, 0, bytes(24), 24))
"""


def test_openat2_opens_what_the_kernel_opens(compare):
    seen = compare(OPENS)
    assert (seen["near 0 8"], seen["far 0 0"], seen["far 0 8"]) == ("top/file", "beside", "EXDEV")
    assert seen["create"] == "0o100640"


FIFOS = """
    os.mkfifo('fifo')
    see('no reader', lambda: openat2('fifo', O_WRONLY | O_NONBLOCK))

    def later(action):
        if not os.fork():
            time.sleep(0.05)
            action()
            os._exit(0)

    later(lambda: os.write(openat2('fifo', O_WRONLY), b'to a waiting reader'))
    with open(openat2('fifo')) as reader:
        seen['read'] = reader.read()
    later(lambda: os.read(os.open('fifo', 0), 1))
    with open(openat2('fifo', O_WRONLY), 'wb', 0) as writer:
        seen['written'] = writer.write(b'x')
    os.wait(), os.wait()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    see('interrupted', lambda: openat2('fifo'))
    signal.alarm(0)
"""


def test_openat2_waits_for_the_other_end_of_a_fifo(compare):
    seen = compare(FIFOS)
    assert (seen["read"], seen["interrupted"]) == ("to a waiting reader", "EINTR")


def test_openat2_has_the_limits_of_openat(box, in_image, workspace, scratch):
    canary = scratch.file("outside/secret", "secret")
    readable = scratch.file("readable/file", "readable")
    source = f"""
        for name, path, flags, bits in [
            ('secret', '{canary}', 0, 0),
            ('read', '{readable}', 0, 0),
            ('write', '{readable}', O_WRONLY, 0),
            ('setuid', 'setuid', O_CREAT, 0o4700),
            ('setgid', 'setgid', O_CREAT, 0o2710),
            ('unnamed', '.', os.O_TMPFILE | O_RDWR, 0o4700),
            ('plain', 'plain', O_CREAT, 0o700),
        ]:
            see(name, lambda: openat2(path, flags, bits) > 0)
            see(name + ' by openat', lambda: os.open(path, flags, bits) > 0)
    """
    seen = observe(box, source, "--workspace", workspace, "--read", readable.parent)
    by_openat2 = {name: result for name, result in seen.items() if " " not in name}
    assert by_openat2 == {name: seen[f"{name} by openat"] for name in by_openat2}
    opened, modes = ["read", "plain"], {"plain": 0o700}
    if in_image:
        # There the bits are left off.
        opened[1:1] = ["setuid", "setgid", "unnamed"]
        modes |= {"setuid": 0o700, "setgid": 0o700}
    assert [name for name, result in by_openat2.items() if result is True] == opened
    assert {file.name: file.stat().st_mode & 0o7700 for file in workspace.iterdir()} == modes


def test_openat2_works_with_no_host_folder(box):
    assert observe(box, "see('made', lambda: text('new', O_CREAT, 0o600, BENEATH))") == {"made": ""}


def test_openat2_finds_the_callers_descriptors_and_never_the_guests(box, backend, workspace, uses):
    uses("private_proc")
    source = """
        reader, writer = os.pipe()
        os.symlink('/proc/self/fd', 'descriptors')
        for folder in '/proc/self/fd', '/dev/fd', 'descriptors', f'/proc/{os.getpid()}/fd':
            os.write(writer, b'own')
            see(folder, lambda: text(f'{folder}/{reader}'))
        see('magic', lambda: text(f'/dev/fd/{reader}', resolve=NO_MAGICLINKS))
        for number in range(writer + 1, 20):
            see(f'unopened {number}', lambda: openat2(f'/proc/self/fd/{number}'))
        for name in 'mem', 'cmdline', 'fd/3', 'exe', 'root':
            see(f'guest {name}', lambda: openat2(f'/proc/{os.getppid()}/{name}'))
    """
    seen = list(observe(box, source, "--workspace", workspace).values())
    assert seen[:5] == ["own"] * 4 + ["ELOOP"]
    # With no PID namespace, the guest's entries exist and are denied.
    assert set(seen[5:]) == ({"ENOENT", "EACCES"} if backend == "landlock" else {"ENOENT"})


def test_openat2_does_not_pass_a_workloads_own_landlock_rules(box, workspace):
    need(landlock_abi(), "Landlock")
    source = """
        open('file', 'w').close()
        if not os.fork():
            READ_FILE = 4
            ruleset = call('landlock_create_ruleset', struct.pack('Q', READ_FILE), 8, 0)
            call('landlock_restrict_self', ruleset, 0)
            see('confined', lambda: text('file'))
            os._exit(seen['confined'] in ('EACCES', 'ENOSYS'))
        seen['denied'] = os.waitstatus_to_exitcode(os.wait()[1])
        see('parent', lambda: text('file'))
    """
    assert observe(box, source, "--workspace", workspace) == {"denied": 1, "parent": ""}


def test_a_folder_can_be_setgid_and_a_tree_of_them_copied(compare, scratch):
    source = """
        import shutil, subprocess
        os.makedirs('tree/sub')
        os.chmod('tree', 0o2775)
        os.fchmod(os.open('tree/sub', 0), 0o2750)
        shutil.copytree('tree', 'copied')
        script = 'cp -a tree cp && chmod -R o-rx cp && mkdir tar && tar c -C tree . | tar xp -C tar'
        subprocess.run(script, shell=True, check=True)
        seen.update({name: [mode(name), mode(name + '/sub')] for name in ('copied', 'cp', 'tar')})
        see('missing', lambda: os.chmod('missing', 0o2775))
    """
    assert compare(source)["cp"] == ["0o42770", "0o42750"]
    assert (scratch.folder("inside") / "tree").stat().st_mode & stat.S_ISGID


def test_a_link_to_a_file_is_not_taken_for_a_folder(box, workspace):
    source = """
        open('file', 'w').close()
        os.symlink('file', 'link')
        for path in 'link', 'link/', f'/proc/self/fd/{os.open("file", 0)}':
            see(path, lambda: os.chmod(path, 0o2755))
    """
    assert list(observe(box, source, "--workspace", workspace).values()) == ["EPERM", "ENOTDIR", "EPERM"]
    assert not (workspace / "file").stat().st_mode & stat.S_ISGID


def test_memfd_create_checks_its_arguments_and_keeps_its_name(box, compare, uses, in_image):
    uses("private_root", "private_proc")
    source = """
        for flags in 0, 1, 3, 0x20, 0xFFFF_FFFF:
            see(f'flags {flags}', lambda: os.get_inheritable(os.memfd_create('name', flags)))
        for name in '', 'name', 'name', 'x' * 250:
            see(name, lambda: os.readlink(f'/proc/self/fd/{os.memfd_create(name)}'))
        for name in '../a/b', 'x' * 249:
            see(name, lambda: [mode(file := os.memfd_create(name)), os.fstat(file).st_nlink])
        see('no name', lambda: call('memfd_create', 0, 0))
    """
    if in_image:
        # The file that stands in for it is in /run there.
        source = source.replace("(name)}')", "(name)}').removeprefix('/run')")
    seen = compare(source)
    assert (seen["flags 4294967295"], seen["name"]) == ("EINVAL", "/memfd:name (deleted)")


def test_a_thread_chooses_among_the_cpus_of_its_limit(box):
    source = """
        own = os.sched_getaffinity(0)
        see('own', lambda: os.sched_setaffinity(0, own))
        see('by id', lambda: os.sched_setaffinity(threading.get_native_id(), own))
        see('no mask', lambda: call('sched_setaffinity', 0, 8, 0))
        see('no such CPU', lambda: os.sched_setaffinity(0, [1000]))
        seen['kept'] = [len(own), os.sched_getaffinity(0) == own]
        see('every CPU', lambda: os.sched_setaffinity(0, range(1024)))
    """
    assert list(observe(box, source, "--cpus", 1).values()) == [
        None,
        None,
        "EFAULT",
        "EINVAL",
        [1, True],
        None,
    ]


def test_a_socket_gets_the_smaller_buffer_that_it_asks_for(compare, place):
    if place[0] == "warm" or place[1] == "filtered" or is_filtered():
        pytest.skip("`pidfd_getfd` cannot reach the socket")
    source = """
        end, _ = socket.socketpair()
        for option in socket.SO_SNDBUF, socket.SO_RCVBUF:
            for size in 1, 8192, 65536:
                end.setsockopt(socket.SOL_SOCKET, option, size)
                seen[f'{option} {size}'] = end.getsockopt(socket.SOL_SOCKET, option)
        see('short', lambda: end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, b'x'))
    """
    assert 16384 in compare(source).values()


def test_harmless_calls_reach_the_kernel(box):
    if is_filtered():
        pytest.skip("the filter around shutfast decides")
    source = """
        clock = ctypes.create_string_buffer(256)
        see('read the clock', lambda: call('adjtimex', clock) >= 0)
        see('handle', lambda: call('name_to_handle_at', -100, b'missing', bytes(8), bytes(8), 0))
    """
    assert observe(box, source) == {"read the clock": True, "handle": "ENOENT"}


def test_a_denied_socket_gets_an_error_that_the_kernel_gives(box, uses):
    uses("loopback")
    source = """
        see('raw', lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP))
        see('ping', lambda: socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP))
        see('SCTP', lambda: socket.socket(socket.AF_INET6, socket.SOCK_STREAM, socket.IPPROTO_SCTP))
        see('audit', lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 9))
        see('TCP', lambda: socket.socket().close())
    """
    assert list(observe(box, source).values()) == ["EPERM", "EACCES", *["EPROTONOSUPPORT"] * 2, None]


def test_sysinfo_and_the_affinity_mask_have_the_sandboxs_size(box):
    source = """
        seen['memory'] = os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')
        seen['cpus'] = len(os.sched_getaffinity(0))
    """
    assert observe(box, source, "--memory", "300M", "--cpus", 1) == {"memory": 300 << 20, "cpus": 1}
    assert observe(box, source) == {"memory": 1 << 30, "cpus": min(8, len(os.sched_getaffinity(0)))}
