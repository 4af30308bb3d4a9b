"""Damaged input for parsers that only the binary reaches. crates/service/tests/fuzz.rs has the rest."""

import gzip
import json
import random
import subprocess
import tarfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from endurance.sizes import EXAMPLES, MUTANTS, SEED
from server.test_archives import archive, member
from support import web
from support.command import PATIENCE, printed
from support.environments import SUITE_PATIENCE, environment
from support.hosts import enter_empty_network
from support.needs import need
from support.server import one_user
from support.users import CURRENT

pytestmark = one_user


def mutants(samples: list[bytes], words: list[bytes], keep_length: bool = False) -> Iterator[bytes]:
    chance = random.Random(SEED)
    for _ in range(MUTANTS):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 3)):
            # Most of an archive is padding.
            while not any(data[max((at := chance.randrange(len(data))) - 1, 0) : at + 1]):
                pass
            piece = chance.choice([chance.choice(words), chance.randbytes(1), chance.choice(words)])
            data[at : at + (len(piece) if keep_length else chance.choice([0, 1, 8]))] = piece
        yield bytes(data)


def with_checksums(data: bytes, headers: list[int]) -> bytes:
    """So that a damaged header is read, and not just refused."""
    blocks = bytearray(data)
    for at in headers:
        blocks[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(blocks[at : at + 512])[0]
    return bytes(blocks)


def test_a_damaged_archive_is_unpacked_in_its_folder_or_refused(api):
    box = api.sandbox(limits={"disk": "16M"})
    box.put("beside", b"old").ok()
    sample = archive(
        member("folder", type=tarfile.DIRTYPE, mode=0o755),
        member("link", type=tarfile.SYMTYPE, linkname=".."),
        member("folder/file", b"text"),
        member("hard", type=tarfile.LNKTYPE, linkname="folder/file"),
        member("long" * 30, b"text"),
    )
    headers = [at for at in range(0, len(sample), 512) if sample[at + 257 : at + 262] == b"ustar"]
    words = [
        b"../",
        b"/",
        b"link/",
        b"../beside\0",
        b"77777777777",
        b"\xff" * 8,
        b"\x80",
        *(bytes([kind]) for kind in b"0125SLKxg"),
    ]
    statuses = Counter()
    for number, data in enumerate(mutants([sample], words, keep_length=True)):
        data = with_checksums(data, headers)
        data = [data, data, gzip.compress(data, mtime=0), data[: number * 37 % 4096]][number % 4]
        reply = box.call("PUT", "/archive", data, path=f"unpacked/{number}")
        assert reply.status in (204, 400, 403, 404, 409, 413), (number, reply)
        statuses[reply.status] += 1
        if number % 20 == 19:
            assert set(box.names(path="unpacked")) <= set(map(str, range(number + 1)))
            printed(box.sh("chmod -R u+rwx unpacked; rm -r unpacked; mkdir unpacked"))
    assert statuses[204], statuses
    assert statuses[400], statuses
    assert box.names() == ["beside", "unpacked"]
    assert box.get("beside").content == b"old"


# So that a run ends in good time even if none is answered.
REQUESTS_PER_RUN = 250
SENDER = """
import json, os, socket, sys, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["http_proxy"])
for request, patience in json.load(sys.stdin):
    with socket.create_connection((proxy.hostname, proxy.port), timeout=30) as connection:
        connection.settimeout(patience)
        answer = b""
        try:
            connection.sendall(bytes.fromhex(request))
            answer = connection.recv(12, socket.MSG_WAITALL)
        except (ConnectionError, TimeoutError):
            pass
        print(answer[9:].decode() or "none")
"""


def test_a_damaged_proxy_request_reaches_no_host_that_is_not_allowed(shutfast):
    need(CURRENT.is_root, "root, for a network namespace in which no address leads anywhere")
    # The namespace is that one thread's, and its children's.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter_empty_network).result()
        thread.submit(send_damaged_requests, shutfast).result()


def send_damaged_requests(shutfast):
    with web.site() as allowed, web.site() as other:
        good, bad = (b"127.0.0.1:%d" % site.port for site in (allowed, other))
        get = b"GET http://%b/a?b HTTP/1.1\r\nHost: %b\r\n\r\n"
        samples = [
            get % (good, good),
            get % (good, bad),
            get % (bad, good),
            b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n\r\nGET / HTTP/1.0\r\n\r\n" % (bad, good),
            b"POST http://%b/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n" % good
            + get % (bad, bad),
        ]
        words = [
            good,
            bad,
            b"@",
            b"#",
            b"\\",
            b":",
            b"[",
            b"%2f",
            b"\r\n",
            b"\n",
            b" ",
            b"\0",
            b"Content-Length: 5\r\n",
        ]
        # A damaged request may never be whole, so its answer is not waited for.
        requests = [((data + b"\r\n\r\n").hex(), 0.2) for data in mutants(samples, words)]
        controls = [(samples[0].hex(), 30), (samples[2].hex(), 30)]
        options = "--allow-host", good.decode(), "--timeout", "10m", "--", "python3", "-c", SENDER
        for first in range(0, len(requests), REQUESTS_PER_RUN):
            batch = requests[first : first + REQUESTS_PER_RUN] + controls
            answers = printed(shutfast.result(*options, stdin=json.dumps(batch))).split()
            assert answers[-2:] == ["200", "403"]
            assert set(answers) <= {"200", "400", "403", "404", "431", "501", "502", "505", "none"}
        assert allowed.seen
        assert other.seen == []


def test_no_request_made_from_the_spec_is_a_server_error(own_server, public_folder):
    server = own_server.start('limits = { timeout = "2s", memory = "128M", disk = "16M" }')
    api = server.client(None, "--role", "admin")
    # Most routes would otherwise only ever answer 404.
    settings = (
        f'[[operations]]\ninclude-path-regex = "^/v1/sandboxes/.id./"\nparameters.id = "{api.sandbox().id}"\n'
    )
    run = api.fresh.sh("true")["id"]
    settings += f'[[operations]]\ninclude-path-regex = "^/v1/runs/.id."\nparameters.id = "{run}"\n'
    settings += '[[operations]]\ninclude-path-regex = "^/v1/approvals$"\nparameters.wait = "1ms"\n'
    words = [
        "--config-file",
        server.scratch.file("schemathesis.toml", settings),
        "run",
        f"{api.url}/openapi.json",
    ]
    words += ["--header", f"Authorization: Bearer {api.token}", "--phases", "fuzzing", "--no-shrink"]
    words += ["--suppress-health-check", "too_slow", "--request-timeout", PATIENCE]
    words += ["--checks", "not_a_server_error,response_schema_conformance"]
    words += ["--max-examples", EXAMPLES, "--seed", SEED, "--exclude-name", "DELETE /v1/sandboxes/{id}"]
    words += ["--exclude-name", "PUT /v1/sandboxes/{id}/archive"]
    # Its answer never ends.
    words += ["--exclude-name", "GET /v1/sandboxes/{id}/files/watch"]
    python = environment("schemathesis", public_folder)
    done = subprocess.run(
        [python, "-c", "from schemathesis.cli import schemathesis; schemathesis()", *map(str, words)],
        cwd=server.scratch.path,
        env={"LANG": "C.UTF-8"},
        capture_output=True,
        text=True,
        timeout=SUITE_PATIENCE,
    )
    print("FIGURES", *[line for line in done.stdout.splitlines() if " generated, " in line])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert server.details("sandbox_created")[1:], "no generated request was a valid one"
