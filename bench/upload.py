"""The server's peak memory while a 1 GB file goes into a sandbox and comes out again."""

import itertools
import os
import time
import zlib

from bench import processes
from bench.errors import BenchError
from bench.figures import MB, Figure, Spread
from bench.rig import Rig
from bench.server import open_sandbox, serve

FILE_MB = 1000


def measure(rig: Rig) -> list[Figure]:
    block = os.urandom(MB)
    expected = 0
    for _ in range(FILE_MB):
        expected = zlib.crc32(block, expected)
    rates: dict[str, list[float]] = {"in": [], "out": []}
    with serve(rig, 'limits = { disk = "3G" }') as server, server.connect() as client:
        route = f"{open_sandbox(client)}/files?path=large"
        before = next(processes.tree(server.pid)).peak_resident_bytes
        for _ in range(rig.rounds):
            start = time.perf_counter()
            head = client.head("PUT", route, FILE_MB * MB)
            b"".join(client.exchange([head, *itertools.repeat(block, FILE_MB)]))
            middle = time.perf_counter()
            received = 0
            for piece in client.exchange([client.head("GET", route)]):
                received = zlib.crc32(piece, received)
            rates["in"].append(FILE_MB / (middle - start))
            rates["out"].append(FILE_MB / (time.perf_counter() - middle))
            if received != expected:
                raise BenchError("the file that came out is not the one that went in")
        peak = next(processes.tree(server.pid)).peak_resident_bytes
    spreads = {name: Spread.of(samples, "MB/s") for name, samples in rates.items()}
    return [
        Figure("the server's peak resident, before", before / MB, "MB"),
        Figure("the server's peak resident, after", peak / MB, "MB", spreads=spreads),
    ]
