"""The risky kernel surface is shut. Each call has arguments that would do nothing if it got through.

In a container the controls cannot be had, because its own filter denies them.
"""

import platform
import signal

import pytest

from support.command import ending, printed
from support.hosts import is_filtered
from support.needs import need_program
from support.syscalls import NAMESPACES, NUMBER, raw_call

# The kernel itself answers these without asking for privilege, so EPERM can only be the filter's.
DENIED = {
    "add_key": (0, 0, 0, 0, 0),
    "bpf": (-1, 0, 1 << 20),
    "chroot": (0,),
    "io_uring_setup": (0, 0),
    "keyctl": (-1,),
    "mount": (0, 0, 0, 0, 0),
    "mount_setattr": (-1, 0, -1, 0, 0),
    "open_tree": (-1, 0, 0),
    "perf_event_open": (0, 0, 0, -1, -1),
    "request_key": (0, 0, 0, 0),
    "setns": (-1, 0),
    "umount2": (0, -1),
    "userfaultfd": (-1,),
}


@pytest.mark.parametrize("name", DENIED)
def test_a_risky_call_is_denied(box, unconfined, name):
    call = raw_call(NUMBER[name], *DENIED[name])
    assert box.attempt(call) == "EPERM"
    assert is_filtered() or unconfined.attempt(call) != "EPERM"


def test_a_waiver_opens_the_allow_list(box):
    call = raw_call(NUMBER["process_vm_readv"], 0, 0, 0, 0, 0, 0)
    assert box.attempt(call) == "EPERM"
    assert box.attempt(call, "--waive", "syscalls") in {"ok", "ENOSYS"}


def test_a_waiver_keeps_what_other_guarantees_rest_on(box, workspace):
    box = box.with_options("--waive", "syscalls", "--workspace", workspace)
    assert box.attempt(raw_call(NUMBER["unshare"], NAMESPACES["user"])) == "EPERM"
    assert box.attempt("open('file', 'w'); os.chmod('file', 0o4700)") == "EPERM"


def test_a_call_whose_arguments_a_filter_cannot_read_looks_absent(box, unconfined):
    call = raw_call(NUMBER["clone3"], 0, 0, 0, 0)
    assert box.attempt(call) == box.attempt(call, "--waive", "syscalls") == "ENOSYS"
    assert is_filtered() or unconfined.attempt(call) == "EINVAL"


def test_only_a_harmless_personality_can_be_chosen(box, backend):
    no_randomisation, map_page_zero, read_implies_exec = 0x4_0000, 0x10_0000, 0x40_0000
    for flag in map_page_zero, read_implies_exec:
        assert box.attempt(raw_call(NUMBER["personality"], no_randomisation | flag)) == "EPERM"
    # An engine's own filter denies it.
    if backend in {"native", "landlock"} and not is_filtered():
        assert box.attempt(raw_call(NUMBER["personality"], no_randomisation)) == "ok"
    assert box.attempt(raw_call(NUMBER["personality"], 0xFFFF_FFFF)) in {"ok", "ENOSYS"}


def test_an_unknown_call_looks_absent(box):
    assert box.attempt(raw_call(1000)) == "ENOSYS"
    assert box.attempt(raw_call(NUMBER["getpid"])) == "ok"


@pytest.mark.parametrize("kind", NAMESPACES)
def test_no_namespace_can_be_made(box, unconfined, kind):
    call = raw_call(NUMBER["unshare"], NAMESPACES["user"] | NAMESPACES[kind])
    assert box.attempt(call) == "EPERM"
    assert is_filtered() or unconfined.attempt(call) == "ok"


def test_clone_cannot_make_a_namespace(box):
    def clone(flags):
        fork = raw_call(NUMBER["clone"], flags | signal.SIGCHLD, 0, 0, 0, 0)
        return f"parent = os.getpid()\n{fork}os.getpid() == parent or os._exit(0)"

    assert box.attempt(clone(NAMESPACES["user"])) == "EPERM"
    assert box.attempt(clone(0)) == "ok"


def test_input_cannot_be_pushed_into_a_terminal(box, uses):
    uses("terminal")
    own_terminal = (
        "import termios\nos.fork() and os._exit(os.wait()[1])\nos.setsid()\n_, tty = os.openpty()\n"
    )
    own_terminal += "fcntl.ioctl(tty, termios.TIOCSCTTY, 0)\nsignal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
    assert box.attempt(own_terminal + "fcntl.ioctl(tty, termios.TIOCSTI, b'x')") == "EPERM"
    # The kernel ignores the upper half of a request, so a filter must too.
    wide = "libc = ctypes.CDLL(None, use_errno=True)\n"
    wide += "if libc.ioctl(tty, ctypes.c_ulong(1 << 32 | termios.TIOCSTI), b'x'):\n"
    wide += "    raise OSError(ctypes.get_errno(), 'ioctl')"
    assert box.attempt(own_terminal + wide) == "EPERM"
    assert box.attempt(own_terminal + "fcntl.ioctl(tty, termios.TIOCGWINSZ, bytes(8))") == "ok"


I386_GETPID = r"""
#include <stdio.h>
int main(void) {
    int answer = 20;
    puts("calling");
    fflush(stdout);
    __asm__ volatile("int $0x80" : "+a"(answer) : : "r8", "r9", "r10", "r11", "memory");
    puts(answer > 0 ? "answered" : "denied");
}
"""

if platform.machine() == "x86_64":

    def test_the_i386_abi_is_shut(box, scratch):
        need_program("gcc")
        result = box.result("--code", scratch.file("getpid.c", I386_GETPID))
        assert result["stdout"].startswith("calling\n"), result
        assert "answered" not in result["stdout"]

    def test_the_x32_abi_is_shut(box):
        source = "import ctypes; print(ctypes.CDLL(None).syscall({}) > 0)"
        result = box.python(source.format(0x4000_0000 | NUMBER["getpid"]))
        assert result["stdout"] == "False\n" or ending(result) == ("signaled", 128 + signal.SIGSYS)
        assert printed(box.python(source.format(NUMBER["getpid"]))) == "True"
