"""E2B's code interpreter: /execute and its contexts."""

import json
from concurrent.futures import ThreadPoolExecutor

from support.e2b import E2bApi, e2b_error
from support.host import wait_until
from support.needs import need_program


def execute(box, code, **fields):
    reply = box.call("POST", "/execute", {"code": code, **fields})
    assert reply.status == 200, reply
    # Python's client splits lines like this, and so at more than a line feed.
    return [json.loads(line) for line in reply.body.decode().splitlines()]


def of_type(lines, kind):
    return [line for line in lines if line["type"] == kind]


def text(lines, kind="stdout"):
    return "".join(line["text"] for line in of_type(lines, kind))


def new_context(box, **fields):
    return box.call("POST", "/contexts", fields).ok()["id"]


def test_output_results_and_counts(e2b_box):
    execute(e2b_box, "x = 1")
    code = "import sys; print('a\\u2028b', end=''); sys.stderr.write('e'); display([x]); 'last'"
    lines = execute(e2b_box, code)
    assert lines[0] == {"type": "number_of_executions", "execution_count": 2}
    assert (text(lines), text(lines, "stderr")) == ("a\u2028b", "e")
    shown, last = of_type(lines, "result")
    assert (shown["json"], shown["is_main_result"]) == ([1], False)
    assert (last["text"], last["is_main_result"]) == ("last", True)


def test_an_install_that_fails_is_no_error_as_in_jupyter(e2b_box):
    lines = execute(e2b_box, "!pip install --no-index ./absent")
    assert (of_type(lines, "error"), of_type(lines, "result")) == ([], [])
    assert text(lines, "stderr")
    assert of_type(execute(e2b_box, "raise SystemExit(3)"), "error")


def test_an_exception_is_whole_and_is_not_output(e2b_box):
    lines = execute(e2b_box, "class Final(BaseException): pass\nraise Final('a\\n' * 200_000)")
    (error,) = of_type(lines, "error")
    assert (error["name"], error["value"]) == ("Final", "a\n" * 200_000)
    assert "line 2" in error["traceback"]
    assert text(lines, "stderr") == ""


def test_text_with_no_line_end_is_streamed_and_a_hang_up_interrupts_the_cell(e2b_box):
    code = "import time; x = 'kept'; print('begun', end=''); time.sleep(600)"
    with e2b_box.open("POST", "/execute", {"code": code}) as response:
        lines = map(json.loads, response)
        assert next(line for line in lines if line["type"] == "stdout")["text"] == "begun"
    wait_until(lambda: not e2b_box.native.in_progress(), "the run has ended")
    assert text(execute(e2b_box, "print(x)")) == "kept\n"


def test_each_context_has_its_own_state_and_folder_until_it_is_restarted(e2b_box):
    need_program("node")
    e2b_box.native.sh("mkdir -p a/b")
    for language, change, show in [
        ("python", "import os; x = 1; os.chdir('b')", "import os; print('x' in dir(), os.getcwd())"),
        ("js", "let x = 1; process.chdir('b')", "console.log(typeof x == 'number', process.cwd())"),
        ("bash", "x=true; cd b", "echo ${x-false} $PWD"),
    ]:
        context = new_context(e2b_box, language=language, cwd="a")
        execute(e2b_box, change, context_id=context)
        assert text(execute(e2b_box, show, context_id=context)).lower() == "true /home/user/a/b\n"
        assert text(execute(e2b_box, show, language=language)).lower() == "false /home/user\n"

        assert e2b_box.call("POST", f"/contexts/{context}/restart").status == 204
        lines = execute(e2b_box, show, context_id=context)
        assert (lines[0]["execution_count"], text(lines).lower()) == (1, "false /home/user/a\n")

        assert e2b_box.call("GET", "/contexts").ok()[-1]["id"] == context
        assert e2b_box.call("DELETE", f"/contexts/{context}").status == 204
        e2b_error(e2b_box.call("POST", "/execute", {"code": show, "context_id": context}), 404)


def test_variables_hold_for_one_execution_over_the_sandboxs(e2b_api):
    need_program("node")
    box = e2b_api.create(envVars={"A": "own"})
    for language, show in [
        ("python", "import os; print(os.environ['A'], os.environ.get('B', '-'))"),
        ("javascript", "console.log(process.env.A, process.env.B ?? '-')"),
        ("bash", "echo $A ${B--}"),
    ]:
        assert text(execute(box, show, language=language, env_vars={"A": "a", "B": "b"})) == "a b\n"
        assert text(execute(box, show, language=language)) == "own -\n"


def test_javascript_imports_awaits_and_says_when_its_state_is_lost(e2b_box):
    need_program("node")
    code = """
        import { sep as slash } from 'path'
        const source = `\nimport a from 'b'; import('c')`;
        slash + (await import('os')).EOL + source
    """
    (result,) = of_type(execute(e2b_box, code, language="js"), "result")
    assert result["text"] == "/\n\nimport a from 'b'; import('c')"
    (error,) = of_type(execute(e2b_box, "throw new RangeError(slash)", language="js"), "error")
    assert (error["name"], error["value"]) == ("RangeError", "/")
    assert "state was lost" in text(execute(e2b_box, "process.exit()", language="js"), "stderr")
    assert text(execute(e2b_box, "console.log(typeof slash)", language="js")) == "undefined\n"


def test_what_cannot_be_done_is_refused(e2b_box):
    assert "no interpreter" in e2b_error(
        e2b_box.call("POST", "/execute", {"code": "1", "language": "r"}), 400
    )
    assert "cannot keep the state" in e2b_error(e2b_box.call("POST", "/contexts", {"language": "c"}), 400)
    assert "absent" in e2b_error(e2b_box.call("POST", "/contexts", {"cwd": "absent"}), 404)
    assert "no state is kept" in text(execute(e2b_box, "exit 3", language="sh"), "stderr")
    contexts = [new_context(e2b_box) for _ in range(31)]
    last = new_context(e2b_box)
    assert "32 named interpreters" in e2b_error(e2b_box.call("POST", "/contexts", {}), 409)
    assert e2b_box.call("DELETE", f"/contexts/{last}").status == 204
    assert new_context(e2b_box) not in contexts


def test_executions_meet_the_gate_the_limits_and_the_audit_log(own_server):
    own_server.start('gate = { deny = ["rm -r"], ask = ["touch"] }\nlimits.output = "4K"')
    api = own_server.client()
    box = E2bApi(api).create()
    for denied in {"code": "!rm -r x"}, {"code": "rm -r x", "language": "bash"}:
        e2b_error(box.call("POST", "/execute", denied), 403)
    assert len(own_server.details("run_denied")) == 2

    person = own_server.client(api.tenant, "--role", "approve")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(execute, box, "!touch a\nprint('out'); 1")

        def pending():
            return person.get("/v1/approvals", status="pending").ok()["approvals"]

        wait_until(pending, "a person is asked")
        person.post(f"/v1/approvals/{pending()[0]['id']}/approve", {}).ok()
        lines = waiting.result()
    assert (text(lines), of_type(lines, "result")[0]["text"]) == ("out\n", "1")
    assert [each["sandbox"] for each in own_server.details("run_started")] == [box.native.id]

    lines = execute(box, "display('a' * 5000); 2")
    assert [line["text"] for line in of_type(lines, "result")] == ["2"]
    assert of_type(lines, "error")[0]["name"] == "ResultTooLarge"


def test_another_sandboxs_token_reaches_no_context(e2b_box, stranger):
    context = new_context(e2b_box)
    other = E2bApi(stranger).create()
    for method, route, body in [
        ("POST", "/execute", {"code": "1", "context_id": context}),
        ("POST", f"/contexts/{context}/restart", None),
        ("DELETE", f"/contexts/{context}", None),
    ]:
        e2b_error(other.call(method, route, body), 404)
        e2b_error(other.call(method, route, body, headers={"E2b-Sandbox-Id": e2b_box.id}), 401)
        assert e2b_box.call(method, route, body).status in (200, 204)
