"""The ways to show a chart, an image or a table."""

import base64
import json

import pytest

from support.command import printed
from support.needs import need_program
from support.server import one_user

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="


def results(box, cell):
    result = box.python(cell)
    assert (printed(result), result["stderr"]) == ("", "")
    return result["results"]


def images(box, cell):
    shown = [base64.b64decode(value["image/png"]) for value in results(box, cell) if "image/png" in value]
    assert all(image.startswith(b"\x89PNG") for image in shown)
    return shown


@one_user
@pytest.mark.parametrize("installed", [False, True], ids=["stand-in", "IPython"])
def test_ipythons_display(request, box, installed):
    box = request.getfixturevalue("notebook") if installed else box
    box.put("a.png", base64.b64decode(PIXEL)).ok()
    printed(box.python("import IPython.display; from IPython.display import *"))
    assert printed(box.python("print(hasattr(IPython, 'embed'))")) == str(installed)
    for cell, kind, expected in [
        ("display(HTML('<b>a</b>'))", "text/html", "<b>a</b>"),
        ("Markdown('# a')", "text/markdown", "# a"),
        ("IPython.display.display(Image('a.png', width=5))", "image/png", PIXEL),
        ("Image(filename='a.png')", "image/png", PIXEL),
        ("Image(data=open('a.png', 'rb').read())", "image/png", PIXEL),
        ("Image(url='http://a.invalid/a.png')", "text/html", '<img src="http://a.invalid/a.png"/>'),
        ("SVG('<svg/>')", "image/svg+xml", "<svg/>"),
        ("Math('a^2')", "text/latex", r"$\displaystyle a^2$"),
        ("JSON({'a': 1})", "application/json", '{"a": 1}'),
        ("clear_output(wait=True); display({'text/csv': 'a,b'}, raw=True)", "text/csv", "a,b"),
        ("display_html('<hr>', raw=True)", "text/html", "<hr>"),
        ("display(display_id=True).update(2)", "text/plain", "2"),
    ]:
        assert [value[kind] for value in results(box, cell)] == [expected], cell


@one_user
def test_a_library_does_not_take_the_stand_in_for_ipython(box):
    library = (
        "import importlib.util\nFOUND = importlib.util.find_spec('IPython') is not None\n"
        "def show():\n    from IPython.display import display\n    display(1)"
    )
    box.put("site-packages/library.py", library.encode()).ok()
    cell = "import sys; sys.path.append('./site-packages'); import library; library.show(); library.FOUND"
    assert results(box, cell) == [{"text/plain": "1"}, {"text/plain": "False"}]


@one_user
def test_the_methods_by_which_a_value_shows_itself(box):
    cell = """
        class Bundle:
            def _repr_mimebundle_(self, include=None, exclude=None):
                return {"text/plain": "bundle", "image/svg+xml": b"<svg/>", "a/b+json": {"a": [1]}}, {}
            def _repr_png_(self): return b"\\x89PNG", {"width": 1}
            def _repr_html_(self): raise ValueError
            def _repr_latex_(self): return None
        class Own:
            def _ipython_display_(self): display(1, 2)
        display(Bundle(), Own(), Bundle)
    """
    bundle = {
        "text/plain": "bundle",
        "image/svg+xml": "<svg/>",
        "a/b+json": '{"a": [1]}',
        "image/png": "iVBORw==",
    }
    plain = [{"text/plain": text} for text in ("1", "2", "<class '__main__.Bundle'>")]
    assert results(box, cell) == [bundle, *plain]


def test_each_way_to_show_a_figure_gives_one_image(notebook):
    printed(notebook.python("import matplotlib, matplotlib.pyplot as plt, PIL.Image"))
    draw = "fig, ax = plt.subplots(figsize=(1, 1)); ax.axis('off'); ax.plot([1, 2])\n"
    for ending in (
        "fig.show()",
        "fig",
        "display(fig); plt.show()",
        "matplotlib.use('Agg'); plt.show(block=False)",
        "plt.savefig('a.png'); plt.show(); plt.clf()",
        "fig.show(); plt.savefig('a.png'); assert len(PIL.Image.open('a.png').getcolors(9999)) > 1",
        "plt.close(); PIL.Image.open('a.png').show()",
        "plt.close(); PIL.Image.new('CMYK', (1, 1)).show()",
        "plt.close(); PIL.Image.open('a.png')",
        "exit()",
    ):
        assert len(images(notebook, draw + ending)) == 1, ending
    assert len(set(images(notebook, draw + "fig.show(); ax.plot([2, 1]);"))) == 2
    assert notebook.python(draw + "1 / 0")["results"] == []
    assert results(notebook, "pass") == []


def test_seaborn_and_styled_tables(notebook):
    cell = "import pandas, seaborn; frame = pandas.DataFrame({'a': [1, 42]}); seaborn.FacetGrid(frame)"
    assert [sorted(value) for value in results(notebook, cell)] == [["image/png", "text/plain"]]
    [table] = results(notebook, "frame.style.format('{:.1f}')")
    assert "42.0</td>" in table["text/html"]
    assert "42" in table["text/plain"]


def test_a_plotly_chart_comes_as_json_and_as_an_image(notebook):
    need_program("chromium")
    cell = "import plotly.graph_objects as go; fig = go.Figure(go.Bar(y=[1, 42]), {'title': 'Sales'})\n"
    [chart] = results(notebook, cell + "fig.show()")
    assert json.loads(chart["application/vnd.plotly.v1+json"])["data"] == [{"y": [1, 42], "type": "bar"}]
    assert chart["text/plain"] == "<Plotly chart 'Sales' (bar)>"
    assert base64.b64decode(chart["image/png"]).startswith(b"\x89PNG")


def test_a_plotly_chart_says_why_it_has_no_image(notebook):
    cell = """
        import sys, unittest.mock, plotly.graph_objects as go, plotly.offline
        fig = go.Figure(go.Bar(y=[1]))
        with unittest.mock.patch.dict(sys.modules, kaleido=None):
            display(fig)
            fig.show(renderer="browser")
            plotly.offline.init_notebook_mode()
            plotly.offline.iplot(fig)
    """
    charts = results(notebook, cell)
    assert [sorted(chart) for chart in charts] == [["application/vnd.plotly.v1+json", "text/plain"]] * 3
    assert "install kaleido" in charts[0]["text/plain"]


def test_altair_and_bokeh(notebook):
    cell = "import altair; chart = altair.Chart({'values': [{'a': 42}]}).mark_bar(); chart.show(); chart"
    first, second = results(notebook, cell)
    [kind] = [kind for kind in first if "vegalite" in kind]
    assert json.loads(first[kind])["mark"] == {"type": "bar"}
    assert second[kind] == first[kind]
    cell = """
        from bokeh.plotting import figure, output_notebook, show
        output_notebook(); plot = figure(title="Sales"); plot.line([1, 2], [3, 4]); show(plot)
    """
    [chart] = results(notebook, cell)
    assert "Sales" in chart["application/json"]
    assert len(chart["text/html"]) < 100_000
