"""Bytes in and out: exact, bounded when captured, and never cut when streamed."""

import base64
import os
import random
import re

from support import host
from support.command import ending, finish, printed

FLOOD = 200 << 20


def test_captured_output_is_capped_in_flat_memory(box, workspace):
    script = f"yes | head -c {FLOOD}; echo summary; touch printed; read line; exit 7"
    with box.start("--json", "--workspace", workspace, "--", "sh", "-c", script) as process:
        host.wait_until((workspace / "printed").exists, "the workload has printed everything")
        peak = host.peak_resident_bytes(process.pid)
        result = finish(process, "\n").result
    assert ending(result) == ("exited", 7)
    assert result["truncated"]
    assert len(result["stdout"]) == 16 << 20
    assert result["stdout"].endswith("y\nsummary\n")
    assert peak < 64 << 20


def test_streamed_output_is_whole_in_flat_memory(box):
    script = f"head -c {FLOOD} /dev/zero; read line"
    with box.start("--output-limit", "1K", "--", "sh", "-c", script) as process:
        received = 0
        while received < FLOOD and (chunk := os.read(process.stdout.fileno(), 1 << 20)):
            received += len(chunk)
        assert received == FLOOD
        assert host.peak_resident_bytes(process.pid) < 20 << 20
        assert finish(process, "\n").output == ""


def assert_both_ends(kept, whole, limit):
    start, left_out, end = re.fullmatch(
        r"(.+)\n\[shutfast: (\d+) bytes are left out]\n(.+)", kept, re.S
    ).groups()
    assert whole.startswith(start)
    assert whole.endswith(end)
    assert len((start + end).encode()) + int(left_out) == len(whole.encode())
    assert limit - 6 <= len(kept.encode()) <= limit


def test_output_is_truncated_only_past_the_limit(box):
    result = box.sh("yes | head -c 1024", "--output-limit", "1K")
    assert (result["stdout"], result["truncated"]) == ("y\n" * 512, False)
    result = box.sh("yes | head -c 1025", "--output-limit", "1K")
    assert result["truncated"]
    assert_both_ends(result["stdout"], "y\n" * 512 + "y", 1024)


def test_stderr_is_capped_too(box):
    result = box.sh("seq 99999; seq 99999 >&2", "--output-limit", "1K")
    assert result["truncated"]
    for stream in "stdout", "stderr":
        assert_both_ends(result[stream], "".join(f"{number}\n" for number in range(1, 100_000)), 512)


def test_a_character_cut_by_the_limit_leaves_text(box):
    result = box.python("print('€' * 1000)", "--output-limit", "1K")
    assert_both_ends(result["stdout"], "€" * 1000 + "\n", 1024)
    assert "stdout_base64" not in result


def test_three_byte_characters_arrive_whole(box):
    source = "print('€' * 100_000, end='')"
    assert box.python(source)["stdout"] == "€" * 100_000
    assert box.run("--", "python3", "-c", source).output == "€" * 100_000


def test_bytes_that_are_not_utf8_can_be_had_raw(box):
    result = box.sh(r"printf 'a\377\0b'; printf '\376' >&2")
    assert result["stdout"] == "a\ufffd\0b"
    assert base64.b64decode(result["stdout_base64"]) == b"a\xff\0b"
    assert base64.b64decode(result["stderr_base64"]) == b"\xfe"


def test_five_megabytes_pass_through_unchanged(box):
    data = random.Random(0).randbytes(5 << 20)
    done = box.run("--", "cat", stdin=data)
    assert done.status == 0
    assert done.raw_stdout == data


def test_cat_ends_when_there_is_no_input(box):
    assert printed(box.result("--", "cat")) == ""


def test_five_megabytes_of_code_run(box, scratch):
    source = f"text = '{'x' * (5 << 20)}'\nprint(len(text))\n"
    assert printed(box.result("--code", scratch.file("big.py", source))) == str(5 << 20)
    assert printed(box.result("--code", "-", stdin=source)) == str(5 << 20)


def test_both_streams_can_be_flooded_at_once(box):
    result = box.sh("yes o | head -c 2M & yes e | head -c 2M >&2; wait")
    assert (len(result["stdout"]), len(result["stderr"])) == (2 << 20, 2 << 20)
    assert (set(result["stdout"]), set(result["stderr"])) == (set("o\n"), set("e\n"))


def test_the_streams_can_be_opened_by_name(box):
    script = "cat /dev/stdin > /dev/stdout; echo warning > /dev/stderr"
    result = box.result("--", "sh", "-c", script, stdin="text")
    assert (printed(result), result["stderr"]) == ("text", "warning\n")
    done = box.run("--", "sh", "-c", script, stdin="text")
    assert (done.output, done.stderr) == ("text", "warning\n")
