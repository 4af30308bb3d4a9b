"""Runs JavaScript cells in one Node.js process, which is this interpreter's child.

Node.js cannot be handed a cell's streams, so it writes to pipes, and this relays them.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from typing import Any

from . import details, results, session

# The limit that tells the guest which run a process belongs to.
RLIMIT_LOCKS = 10
PR_SET_PDEATHSIG = 1
CHUNK_BYTES = 1 << 20
UNCOUNTED = (
    "shutfast: nothing ran: this back end cannot hold JavaScript that keeps its state to `cpu_time`; "
    "run it as a program"
)

# The inspector's REPL mode allows `await` at the top level, and declaring a name again.
EVALUATOR = r"""
(() => {
const util = require("node:util");
const session = new (require("node:inspector").Session)();
const host = new (require("node:net").Socket)({ fd: Number(process.argv.pop()) });
const post = util.promisify(session.post.bind(session));
const DYNAMIC = /(?<![.\w$])import(?=\s*\()/;
const BINDINGS = /(?:([\w$]+)\s*,?\s*)?(?:\*\s*as\s+([\w$]+)\s*|(\{[^}]*\})\s*)?/;
const SOURCE = /(?:from\s*)?(['"][^'"\n]+['"])/;
const IMPORT = RegExp(`${DYNAMIC.source}|(?<![.\\w$])import\\b\\s*${BINDINGS.source}${SOURCE.source}`, "g");
let received;
Object.defineProperty(globalThis, "__shutfast", {
  value: { load: (name) => import(name), receive: (value) => { received = value; } },
});

function asCall(main, all, names, source) {
  if (!source) return "__shutfast.load";
  const module = `await __shutfast.load(${source})`;
  const patterns = [main && `{ default: ${main} }`, all, names?.replace(/\s+as\s+/g, ": ")].filter(Boolean);
  return patterns.length ? `var ${patterns.map((each) => `${each} = ${module}`)}` : `void ${module}`;
}

// A cell is not a module, so its imports become calls. A stray `@` is harmless only in a string or a comment.
function withoutImports(code) {
  const isText = (place) => {
    const marked = code.replace(IMPORT, (_, main, all, names, source, at) =>
      (at === place ? "@" : "") + asCall(main, all, names, source));
    try {
      return Boolean(new (require("node:vm").Script)(`async () => {${marked}\n}`));
    } catch {
      return false;
    }
  };
  return code.replace(IMPORT, (found, main, all, names, source, at) =>
    isText(at) ? found : asCall(main, all, names, source));
}

async function unwrap({ objectId, value, unserializableValue }) {
  const target = await post("Runtime.evaluate", { expression: "__shutfast", objectGroup: "cell" });
  await post("Runtime.callFunctionOn", {
    objectId: target.result.objectId,
    functionDeclaration: "function (value) { this.receive(value); }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  return { value: received };
}

function describe(error) {
  if (!util.types.isNativeError(error)) {
    const value = typeof error === "string" ? error : util.inspect(error);
    return { name: "Error", value, traceback: `Uncaught ${value}\n` };
  }
  const isOwn = (line) => /^ +at (new Promise|.*(node:|\[eval\]))/.test(line);
  const lines = String(error.stack).split("\n").filter((line) => !isOwn(line));
  return { name: String(error.name), value: String(error.message), traceback: lines.join("\n") + "\n" };
}

async function evaluate(code) {
  const expression = withoutImports(code);
  const request = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
  const { result, exceptionDetails } = await post("Runtime.evaluate", request);
  const { value } = await unwrap(exceptionDetails?.exception ?? result);
  if (exceptionDetails) throw value;
  const settled = await value;
  if (settled === undefined) return {};
  return { text: typeof settled === "string" ? `'${settled}'` : util.inspect(settled) };
}

async function run({ code, env, folder }) {
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  const home = folder && process.cwd();
  try {
    Object.assign(process.env, env);
    if (folder) process.chdir(folder);
    return await evaluate(code);
  } catch (error) {
    return { error: describe(error) };
  } finally {
    for (const [name, value] of before) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    if (home) process.chdir(home);
    await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    for (const stream of [process.stdout, process.stderr]) {
      await new Promise((done) => stream.write("", done));
    }
  }
}

session.connect();
process.on("uncaughtException", (error) => console.error(describe(error).traceback.trimEnd()));
require("node:readline").createInterface({ input: host }).on("line", async (line) => {
  host.write(JSON.stringify(await run(JSON.parse(line))) + "\n");
});
})();
"""


class Node:
    def __init__(self) -> None:
        self.channel, other_end = socket.socketpair()
        prctl = ctypes.CDLL(None).prctl
        with other_end:
            self.process = subprocess.Popen(
                ["node", "-e", EVALUATOR, str(other_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[other_end.fileno()],
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)),
            )
        self.outputs: dict[Any, int] = {self.process.stdout: 1, self.process.stderr: 2}

    def join_this_run(self) -> bool:
        """Makes what Node.js does count as this cell's. The `landlock` back end does not allow that."""
        try:
            resource.prlimit(self.process.pid, RLIMIT_LOCKS, resource.getrlimit(RLIMIT_LOCKS))
        except PermissionError:
            return False
        return True

    def ask(self, request: dict[str, Any]) -> Any:
        """Returns `None` if Node.js has ended."""
        answer = bytearray()
        with contextlib.suppress(ConnectionError):
            self.channel.sendall(json.dumps(request).encode() + b"\n")
            while not answer.endswith(b"\n"):
                if self.channel in self.relay(timeout=None):
                    received = self.channel.recv(CHUNK_BYTES)
                    if not received:
                        break
                    answer += received
        self.relay(timeout=0)
        return json.loads(answer) if answer.endswith(b"\n") else None

    def relay(self, timeout: float | None) -> list[Any]:
        """Passes on all that the pipes hold. Returns what was ready to be read."""
        ready: list[Any] = select.select([self.channel, *self.outputs], [], [], timeout)[0]
        for pipe in self.outputs.keys() & ready:
            chunk = os.read(pipe.fileno(), CHUNK_BYTES)
            with open(self.outputs[pipe], "wb", closefd=False) as output:
                output.write(chunk)
            if not chunk:
                del self.outputs[pipe]
        return ready


node: Node | None = None


def run(cell: dict[str, Any]) -> int:
    """Returns the cell's exit status."""
    global node
    try:
        node = node or Node()
    except FileNotFoundError:
        print("shutfast: nothing ran: JavaScript needs `node`, which the sandbox lacks", file=sys.stderr)
        return 127
    if not node.join_this_run() and cell["has_cpu_limit"]:
        print(UNCOUNTED, file=sys.stderr)
        return 1
    answer = node.ask({name: cell[name] for name in ("code", "env", "folder")})
    if answer is None:
        # The end of the interpreter tells the host that state was lost.
        status = node.process.wait()
        os._exit(status if status >= 0 else 128 - status)
    if "text" in answer:
        results.send(
            {**({results.MAIN_MARK: "true"} if session.has_details else {}), "text/plain": answer["text"]}
        )
    if "error" not in answer:
        return 0
    if session.has_details:
        results.send({details.ERROR: json.dumps(answer["error"], ensure_ascii=False)})
    else:
        sys.stderr.write(answer["error"]["traceback"])
    return 1
