"""The real client of the code interpreter."""

import os
import threading

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from support.e2b import E2bApi


@pytest.fixture
def e2b_api(own_server):
    chart_python = os.environ["CHART_PYTHON"]
    return E2bApi(own_server.start(f'python.interpreter = "{chart_python}"').client())


def test_tables_charts_errors_and_a_kill():
    sandbox = Sandbox.create()
    context = sandbox.create_code_context()
    code = "import pandas; frame = pandas.DataFrame({'a': [1, None]}); frame"
    (table,) = sandbox.run_code(code, context=context).results
    assert (table.data, "<table" in table.html, table.is_main_result) == ({"a": [1, None]}, True, True)
    (chart,) = sandbox.run_code("frame.plot();", context=context).results
    assert chart.png.startswith("iVBOR")
    assert sandbox.run_code("frame").error.name == "NameError"

    def kill(_):
        threading.Thread(target=sandbox.kill).start()

    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; print(); time.sleep(600)", on_stdout=kill)
