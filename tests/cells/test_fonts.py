"""Chinese, Japanese and Korean labels in matplotlib."""

import subprocess

import pytest

from support.command import printed
from support.needs import need, need_program
from support.server import one_user

# A missing character is drawn as a box that is the same for all of its script.
COMPARE = """
import io, matplotlib.pyplot as plt
def drawn(label):
    figure, file = plt.figure(figsize=(1, 0.5)), io.BytesIO()
    figure.text(0, 0.3, label)
    figure.savefig(file, format="raw")
    plt.close(figure)
    return file.getvalue()
def check():
    pairs = ["销售", "體臺", "あい", "한국", ("销 $x^2$", "售 $x^2$")]
    print([drawn(one) != drawn(other) for one, other in pairs].count(True))
"""


@pytest.fixture(autouse=True)
def _cjk_font():
    fonts = subprocess.run([need_program("fc-list"), ":lang=zh:lang=ko"], capture_output=True).stdout
    need(fonts, "a font for Chinese and Korean, such as fonts-wqy-microhei")


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "plt.rcParams['font.sans-serif'] = ['SimHei']",
        "plt.rcParams['font.family'] = ['Microsoft YaHei', '宋体']",
        "plt.style.use('classic')",
        "import seaborn; seaborn.set_theme()",
    ],
)
def test_labels_are_text_with_no_warning(notebook, setting):
    result = notebook.run(code=f"{COMPARE}\nwith plt.rc_context():\n    {setting}\n    check()")
    assert (printed(result), result["stderr"]) == ("5", "")


@one_user
def test_a_script_that_saves_a_chart_gets_the_font_too(shutfast, scratch, venv_python):
    code = COMPARE + "plt.rc('font', family='SimHei'); check(); plt.title('销售'); plt.savefig('a.pdf')"
    result = shutfast.result("--python", venv_python, "--code", scratch.file("a.py", code))
    assert (printed(result), result["stderr"]) == ("5", "")


def test_with_no_such_font_there_is_one_warning(notebook):
    cell = """
from matplotlib.font_manager import fontManager
fonts = fontManager.ttflist
fontManager.ttflist = [font for font in fonts if font.name.startswith("DejaVu")]
try:
    print(drawn("销售额") == drawn("销售量"))
finally:
    fontManager.ttflist = fonts
"""
    result = notebook.run(code=COMPARE + cell)
    assert printed(result) == "True"
    [warning] = result["stderr"].splitlines()
    assert "Noto Sans CJK" in warning
