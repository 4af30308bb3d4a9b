"""The Python interpreter that keeps state between a sandbox's runs. Standard library only.

It runs inside the sandbox and is as untrusted as the code that it is given. Standard input starts
as a socket to the guest. Each cell arrives there as a length, JSON, and four descriptors: its
input, output, errors and results. The answer is an exit status and what the cell used.
"""

from __future__ import annotations

import array
import ast
import builtins
import contextlib
import importlib.util
import io
import json
import linecache
import os
import resource
import signal
import site
import socket
import struct
import sys
import types
from binascii import b2a_base64
from collections.abc import Iterator
from typing import Any

LENGTH = struct.Struct("<I")
ANSWER = struct.Struct("<BQQ")
DESCRIPTORS = 4
IS_COROUTINE = 0x80
# Source is kept for tracebacks through functions that earlier cells defined.
MOST_KEPT_SOURCE = 8 << 20
RICH_FORMS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}


class Results:
    """Sends rich values to the host, one line of JSON each."""

    def __init__(self) -> None:
        self.pipe: io.BufferedWriter | None = None

    def send(self, forms: dict[str, Any]) -> None:
        texts = {
            kind: b2a_base64(form, newline=False).decode() if isinstance(form, bytes) else form
            for kind, form in forms.items()
            if isinstance(form, (bytes, str))
        }
        if self.pipe is not None:
            self.pipe.write(json.dumps(texts, ensure_ascii=False).encode(errors="replace") + b"\n")
            self.pipe.flush()

    def display(self, *values: Any) -> None:
        for value in values:
            figures = sys.modules.get("matplotlib.figure")
            if figures is not None and isinstance(value, figures.Figure):
                self.send_figure(value)
                continue
            forms = {"text/plain": repr(value)}
            for kind, method in RICH_FORMS.items():
                # One form that fails must not hide the others.
                with contextlib.suppress(Exception):
                    if hasattr(type(value), method):
                        forms[kind] = getattr(value, method)()
            self.send(forms)

    def send_figure(self, figure: Any) -> None:
        image = io.BytesIO()
        try:
            figure.savefig(image, format="png", bbox_inches="tight")
        finally:
            if "matplotlib.pyplot" in sys.modules:
                sys.modules["matplotlib.pyplot"].close(figure)
        self.send({"image/png": image.getvalue(), "text/plain": repr(figure)})

    def show_charts(self, *_arguments: Any, **_options: Any) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is not None and hasattr(pyplot, "get_fignums"):
            for number in pyplot.get_fignums():
                self.send_figure(pyplot.figure(number))


class PyplotHook:
    """Makes `pyplot.show()` send the charts, whenever pyplot comes to be imported."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.searching = False

    def patch(self, pyplot: Any) -> None:
        pyplot.show = lambda *_arguments, **_options: self.results.show_charts()

    def find_spec(self, name: str, *_rest: Any) -> Any:
        if name != "matplotlib.pyplot" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_patch(pyplot: Any) -> None:
                load(pyplot)
                self.patch(pyplot)

            spec.loader.exec_module = load_and_patch
        return spec


class Interpreter:
    def __init__(self) -> None:
        self.results = Results()
        self.main = types.ModuleType("__main__")
        self.loop: Any = None
        self.in_cell = False
        self.cells = 0
        self.kept: dict[str, int] = {}
        self.kept_bytes = 0

    def interrupt(self, *_details: Any) -> None:
        if self.in_cell:
            raise KeyboardInterrupt

    def run(self, source: str) -> int:
        try:
            self.in_cell = True
            try:
                self.evaluate(source)
                self.results.show_charts()
            finally:
                self.in_cell = False
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                return (leaving.code or 0) & 0xFF
            print(leaving.code, file=sys.stderr)
            return 1
        except BaseException as error:
            report(error)
            # A half-drawn chart would turn up in the next run's results.
            if hasattr(sys.modules.get("matplotlib.pyplot"), "close"):
                sys.modules["matplotlib.pyplot"].close("all")
            return 1
        return 0

    def evaluate(self, source: str) -> None:
        name = self.keep(source)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree: Any = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        shown = tree.body and isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";")
        last = ast.Expression(tree.body.pop().value) if shown else None
        # Both are compiled first, so that a syntax error runs nothing.
        steps = [compile(tree, name, "exec", flags, dont_inherit=True)]
        if last is not None:
            steps.append(compile(last, name, "eval", flags, dont_inherit=True))
        for step in steps:
            value = eval(step, vars(self.main))
            if step.co_flags & IS_COROUTINE:
                value = self.wait_for(value)
        if value is not None:
            vars(builtins)["_"] = value
            self.results.display(value)

    def keep(self, source: str) -> str:
        self.cells += 1
        name = f"<cell {self.cells}>"
        linecache.cache[name] = (len(source), None, [line + "\n" for line in source.split("\n")], name)
        self.kept[name] = len(source) + 512
        self.kept_bytes += self.kept[name]
        while self.kept_bytes > MOST_KEPT_SOURCE and len(self.kept) > 1:
            oldest = next(iter(self.kept))
            self.kept_bytes -= self.kept.pop(oldest)
            linecache.cache.pop(oldest, None)
        return name

    def wait_for(self, coroutine: Any) -> Any:
        import asyncio

        # One loop for every cell, since connections and tasks belong to theirs.
        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()


def report(error: BaseException) -> None:
    """Prints a traceback that starts and ends in the user's code."""
    import traceback

    summary = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in summary.stack if frame.filename != __file__]
    first = next((at for at, frame in enumerate(frames) if frame.filename.startswith("<cell ")), 0)
    summary.stack[:] = frames[first:]
    os.write(2, "".join(summary.format()).encode(errors="backslashreplace"))


@contextlib.contextmanager
def environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def working_folder(folder: str | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    before = os.open(".", os.O_PATH)
    os.chdir(folder)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.fchdir(before)
            os.close(before)


def receive(guest: socket.socket) -> tuple[Any, list[int]]:
    descriptors = array.array("i")
    space = socket.CMSG_SPACE(DESCRIPTORS * descriptors.itemsize)
    header, attached, _, _ = guest.recvmsg(LENGTH.size, space, socket.MSG_CMSG_CLOEXEC)
    if not header:
        sys.exit()
    descriptors.frombytes(attached[0][2])
    body = bytearray(LENGTH.unpack(header)[0])
    unread = memoryview(body)
    while unread:
        unread = unread[guest.recv_into(unread) or sys.exit() :]
    return json.loads(body), list(descriptors)


def attach(descriptors: list[int]) -> None:
    """Makes the cell's streams the process's, so that child processes and C code write to them."""
    for number, descriptor in enumerate(descriptors):
        if descriptor != number:
            os.dup2(descriptor, number)
            os.close(descriptor)
    # A new reader, with nothing left over from the last cell's input.
    sys.stdin = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)  # noqa: SIM115
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(getattr(sys, name), "closed", False):
            setattr(sys, name, io.TextIOWrapper(io.FileIO(number, "w", False), "utf-8", write_through=True))


def usage() -> tuple[float, int]:
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(used.ru_utime + used.ru_stime for used in both), max(used.ru_maxrss for used in both) * 1024


def main() -> None:
    guest = socket.socket(fileno=os.dup(0))
    guest.setblocking(True)
    interpreter, own_pid = Interpreter(), os.getpid()
    signal.signal(signal.SIGINT, interpreter.interrupt)
    # This module is kept under another name, so that its globals are not collected.
    sys.modules["_shutfast_interpreter"] = sys.modules["__main__"]
    sys.modules["__main__"] = interpreter.main
    sys.argv, sys.path[0] = [""], ""
    hook = PyplotHook(interpreter.results)
    sys.meta_path.insert(0, hook)
    if preloaded := sys.modules.get("matplotlib.pyplot"):
        hook.patch(preloaded)
    vars(builtins)["display"] = interpreter.results.display
    while True:
        cell, descriptors = receive(guest)
        attach(descriptors[:3])
        # An earlier run may have installed a package, or written a module.
        if (packages := site.getusersitepackages()) not in sys.path and os.path.isdir(packages):
            site.addsitedir(packages)
        importlib.invalidate_caches()
        started, _ = usage()
        with open(descriptors[3], "wb") as interpreter.results.pipe, environment(cell["env"]):
            with working_folder(cell["folder"]):
                status = interpreter.run(cell["code"])
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
        interpreter.results.pipe = None
        # A cell that forked must not leave two interpreters.
        if os.getpid() != own_pid:
            os._exit(status)
        ended, peak = usage()
        guest.sendall(ANSWER.pack(status, round((ended - started) * 1000), peak))


if __name__ == "__main__":
    main()
