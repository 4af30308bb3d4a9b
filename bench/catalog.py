"""Every benchmark, by the name that `--only` takes."""

from collections.abc import Callable
from dataclasses import dataclass

from bench import (
    batch,
    crowd,
    download,
    e2b,
    engines,
    footprint,
    growth,
    idle,
    image,
    live,
    neighbour,
    overshoot,
    repository,
    session,
    snapshots,
    speed,
    upload,
    warm,
)
from bench.figures import Figure
from bench.rig import Rig


@dataclass(frozen=True)
class Benchmark:
    summary: str
    measure: Callable[[Rig], list[Figure]]
    rounds: int
    backend: str = "auto"
    runtime: str = ""
    needs_ordinary_user: bool = False
    needs_podman: bool = False


BENCHMARKS = {
    "true": Benchmark("/bin/true, start to exit", speed.true, rounds=600),
    "python": Benchmark("python3 -c pass, start to exit", speed.python, rounds=240),
    "find": Benchmark("find over 30,000 files in the workspace", speed.find, rounds=120),
    "repository": Benchmark("/bin/true in a repository of 100,000 files", repository.measure, rounds=200),
    "landlock-true": Benchmark("/bin/true under landlock", speed.true_under_landlock, 600, "landlock"),
    "landlock-find": Benchmark("the same find under landlock", speed.find_under_landlock, 120, "landlock"),
    "landlock-pandas": Benchmark("Python imports pandas under landlock", speed.pandas, 30, "landlock"),
    "landlock-tar": Benchmark("tar unpacks 2,000 files under landlock", speed.unpack, 20, "landlock"),
    "landlock-forks": Benchmark("a shell starts 200 programs under landlock", speed.forks, 20, "landlock"),
    "footprint": Benchmark("shutfast's own memory while a workload prints 1 GB", footprint.measure, rounds=3),
    "overshoot": Benchmark(
        "how far a workload gets past a supervised memory limit",
        overshoot.measure,
        rounds=15,
        needs_ordinary_user=True,
    ),
    "session": Benchmark("a trivial Python run in an open sandbox, over HTTP", session.measure, rounds=600),
    "e2b": Benchmark("create, run and kill through E2B's protocol", e2b.measure, rounds=30),
    "idle": Benchmark("memory and run latency with 1,000 idle sandboxes", idle.measure, rounds=1000),
    "live": Benchmark("the server's threads with 1,000 idle processes, each with a reader", live.measure, 1),
    "neighbour": Benchmark("a fresh echo beside a tenant at every limit", neighbour.measure, rounds=900),
    "upload": Benchmark("the server's memory while a 1 GB file goes in and out", upload.measure, rounds=3),
    "download": Benchmark("1 GB through the proxy's tunnel", download.measure, rounds=6),
    "growth": Benchmark("code, output, a file and the audit log at ten times the size", growth.measure, 7),
    "warm": Benchmark(
        "pools and the Python template, a new sandbox for each request", warm.measure, rounds=12
    ),
    "batch": Benchmark("small Python programs through run_batch", batch.measure, rounds=6),
    "crowd": Benchmark("a launch beside 2,000 sandboxes", crowd.measure, rounds=2),
    "image": Benchmark("true in a stored image, beside podman run", image.measure, 40, needs_podman=True),
    "snapshots": Benchmark("snapshot, rollback and fork of 100,000 files, 10 changed", snapshots.measure, 7),
    "docker": Benchmark("true under Docker", engines.measure, 16, "docker"),
    "podman": Benchmark("true under Podman", engines.measure, 16, "podman"),
    "gvisor": Benchmark("true under gVisor and Docker", engines.measure, 16, "docker", "runsc"),
    "kubernetes": Benchmark("true in a pod", engines.measure, 4, "kubernetes"),
}
# What `--only small` stands for: the figures for small programs.
SMALL = ["batch", "warm", "true", "python", "crowd"]
