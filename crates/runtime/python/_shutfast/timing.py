"""The magics that run Python code of the cell's. Each takes options, setup code, code, and its caller."""

from __future__ import annotations

import ast
import contextlib
import io
import re
import sys
from collections.abc import Callable
from time import perf_counter
from timeit import Timer
from types import FrameType

from . import cells, results, session

DEFAULT_REPEATS = 7


def prepared(code: str, frame: FrameType) -> Callable[[], object]:
    name = frame.f_code.co_filename
    steps = cells.compile_steps(cells.parse(code, name), code, name)
    return lambda: cells.evaluate(steps, frame.f_globals, frame.f_locals)


def duration(seconds: float) -> str:
    if seconds >= 60:
        return f"{int(seconds // 60)}min {int(seconds % 60)}s"
    for unit, size in ("s", 1.0), ("ms", 1e-3), ("μs", 1e-6):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def option(options: str, letter: str) -> str | None:
    found = re.search(rf"-[oqtc]*{letter} *(\S+)", options)
    return found[1] if found else None


def has_flag(options: str, letter: str) -> bool:
    return bool(re.search(rf"(^|\s)-[oqtc]*{letter}", options))


def time(_options: str, _setup: str, code: str, frame: FrameType) -> object:
    import resource

    run = prepared(code, frame)
    before = resource.getrusage(resource.RUSAGE_SELF)
    started = perf_counter()
    value = run()
    wall = perf_counter() - started
    after = resource.getrusage(resource.RUSAGE_SELF)
    user = after.ru_utime - before.ru_utime
    system = after.ru_stime - before.ru_stime
    print(f"CPU times: user {duration(user)}, sys: {duration(system)}, total: {duration(user + system)}")
    print(f"Wall time: {duration(wall)}")
    return value


class TimeitResult:
    def __init__(self, loops: int, all_runs: list[float]) -> None:
        self.loops = loops
        self.repeat = len(all_runs)
        self.all_runs = all_runs
        self.timings = [total / loops for total in all_runs]
        self.best = min(self.timings)
        self.worst = max(self.timings)
        self.average = sum(self.timings) / self.repeat
        self.stdev = (sum((each - self.average) ** 2 for each in self.timings) / self.repeat) ** 0.5

    def __str__(self) -> str:
        runs = f"{self.repeat} run" + "s" * (self.repeat != 1)
        loops = f"{self.loops:,} loop" + "s" * (self.loops != 1)
        spread = f"{duration(self.average)} ± {duration(self.stdev)}"
        return f"{spread} per loop (mean ± std. dev. of {runs}, {loops} each)"

    def __repr__(self) -> str:
        return f"<TimeitResult : {self}>"


def timeit(options: str, setup: str, code: str, frame: FrameType) -> TimeitResult | None:
    name = frame.f_code.co_filename
    # The statements go into the timer's function as trees, and so keep their lines.
    template = """def inner(_loops, _timer):
        _start = _timer()
        for _ in _loops: pass
        return _timer() - _start"""
    tree = ast.parse(template)
    function = tree.body[0]
    assert isinstance(function, ast.FunctionDef)
    loop = function.body[1]
    assert isinstance(loop, ast.For)
    loop.body = cells.parse(code, name).body or loop.body
    function.body[:0] = cells.parse(setup, name).body
    names = {**frame.f_globals, **frame.f_locals}
    timer = Timer()
    exec(compile(tree, name, "exec", dont_inherit=True), names, vars(timer))
    loops = int(option(options, "n") or timer.autorange()[0])
    result = TimeitResult(loops, timer.repeat(int(option(options, "r") or DEFAULT_REPEATS), loops))
    if not has_flag(options, "q"):
        print(result)
    return result if has_flag(options, "o") else None


def prun(options: str, _setup: str, code: str, frame: FrameType) -> None:
    import cProfile
    import pstats

    profile = cProfile.Profile()
    profile.runcall(prepared(code, frame))
    limit = option(options, "l")
    limits = [] if limit is None else [int(limit) if limit.isdigit() else limit]
    pstats.Stats(profile).strip_dirs().sort_stats(option(options, "s") or "time").print_stats(*limits)


class CapturedOutput:
    def __init__(self) -> None:
        self.streams = {"stdout": io.StringIO(), "stderr": io.StringIO()}
        self.outputs: list[dict[str, str]] = []

    @property
    def stdout(self) -> str:
        return self.streams["stdout"].getvalue()

    @property
    def stderr(self) -> str:
        return self.streams["stderr"].getvalue()

    def __str__(self) -> str:
        return self.stdout

    def show(self) -> None:
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)
        for forms in self.outputs:
            results.send(forms)

    __call__ = show


def capture(options: str, _setup: str, code: str, frame: FrameType) -> None:
    words = options.partition("#")[0].split()
    captured = CapturedOutput()
    for name in words:
        if name.isidentifier():
            session.variables[name] = captured
    with contextlib.ExitStack() as stack:
        if "--no-stdout" not in words:
            stack.enter_context(contextlib.redirect_stdout(captured.streams["stdout"]))
        if "--no-stderr" not in words:
            stack.enter_context(contextlib.redirect_stderr(captured.streams["stderr"]))
        if "--no-display" not in words:
            stack.callback(setattr, results, "captured", results.captured)
            results.captured = captured.outputs
        value = prepared(code, frame)()
        if value is not None:
            results.display(value)
        if charts := sys.modules.get(f"{__package__}.charts"):
            charts.flush_figures()
