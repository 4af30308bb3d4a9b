"""Work that no flag allows gets a note, and the way that the note gives works."""

import os
import platform
import struct

import pytest

from support.command import notes, printed
from support.needs import need_program

OWNER, NAMED_USER, GROUP, MASK, OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
EXIT_32 = ".globl _start\n_start: mov $1, %eax; xor %ebx, %ebx; int $0x80\n"
EXIT_64 = ".globl _start\n_start: mov $60, %eax; xor %edi, %edi; syscall\n"


@pytest.fixture
def box(box, backend, workspace):
    if backend == "landlock":
        pytest.skip("landlock: these are the differences that namespaces make")
    return box.with_options("--workspace", workspace)


def test_process_1_is_hidden(box):
    assert "/proc/self" in notes(box.sh("cat /proc/1/cgroup"))
    assert printed(box.sh("cat /proc/self/cgroup"))


def test_an_access_control_list_cannot_be_copied(box, scratch):
    """As in https://github.com/apptainer/apptainer/issues/1239."""
    tags = [OWNER, NAMED_USER, GROUP, MASK, OTHERS]
    entries = [struct.pack("HHI", tag, os.R_OK, 4242) for tag in tags]
    version = struct.pack("I", 2)
    os.setxattr(scratch.file("ws/shared", "text"), "system.posix_acl_access", version + b"".join(entries))
    assert "`cp -R`" in notes(box.sh("cp -a shared first"))
    assert printed(box.sh("cp -R shared second && cat second")) == "text"


@pytest.mark.parametrize("way", ["fallocate --posix --length", "truncate --size"])
def test_space_cannot_be_reserved_in_a_host_folder(box, way):
    assert way.removesuffix(" --length") in notes(box.sh("fallocate --length 1M first"))
    assert printed(box.sh(f"{way} 1M second && stat --format %s second")) == str(1 << 20)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the programs are for x86")
def test_a_32_bit_program_cannot_run(box, scratch):
    """As in https://github.com/netblue30/firejail/issues/86."""
    need_program("gcc")
    scratch.file("ws/32.s", EXIT_32)
    scratch.file("ws/64.s", EXIT_64)
    assert "64 bits" in notes(box.sh("gcc -m32 -static -nostdlib 32.s && ./a.out"))
    assert printed(box.sh("gcc -static -nostdlib 64.s && ./a.out && echo ran")) == "ran"
