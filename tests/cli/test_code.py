"""`--code`: source in each language."""

import os
from pathlib import Path

import pytest

from support.command import ending, printed
from support.needs import need_program
from support.users import CURRENT

# The program that each language needs, its extension, and source that prints its first argument and exits 3.
LANGUAGES = {
    "python": ("python3", "py", "import sys\nprint(sys.argv[1])\nsys.exit(3)"),
    "bash": ("bash", "bash", 'words=("$@"); echo "${words[0]}"; exit 3'),
    "sh": ("sh", "sh", 'echo "$1"; exit 3'),
    "javascript": ("node", "js", "console.log(process.argv[2]); process.exitCode = 3"),
    "c": (
        "gcc",
        "c",
        "#include <math.h>\n#include <stdio.h>\n"
        "int main(int n, char **v) { puts(v[1]); return sqrt(n + 7); }",
    ),
    "cpp": (
        "g++",
        "cpp",
        '#include <iostream>\nint main(int, char **v) { std::cout << v[1] << "\\n"; return 3; }',
    ),
    "java": (
        "javac",
        "java",
        "public class Greeter { public static void main(String[] v) {"
        " System.out.println(v[0]); System.exit(3); } }",
    ),
    "go": (
        "go",
        "go",
        'package main\nimport ("fmt"; "os")\nfunc main() { fmt.Println(os.Args[1]); os.Exit(3) }',
    ),
    "rust": (
        "rustc",
        "rs",
        'fn main() { println!("{}", std::env::args().nth(1).unwrap()); std::process::exit(3) }',
    ),
}


def with_own_toolchains(shutfast):
    """rustup lives in the home of whoever runs the suite, and is found through their environment."""
    kept = {name: os.environ[name] for name in ["RUSTUP_HOME", "CARGO_HOME"] if name in os.environ}
    return shutfast.with_env(PATH=os.environ["PATH"], HOME=Path.home(), **kept)


def check_language(shutfast, scratch, workspace, language):
    program, extension, source = LANGUAGES[language]
    need_program(program, shutfast.env["PATH"])
    script = scratch.file(f"my-script.{extension}", source)
    result = shutfast.result("--workspace", workspace, "--code", script, "--", "two words")
    assert (result["stdout"], result["stderr"]) == ("two words\n", "")
    assert ending(result) == ("exited", 3)
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize("language", [name for name in LANGUAGES if name != "rust"])
def test_a_language_is_inferred_and_runs(shutfast, scratch, workspace, language):
    check_language(shutfast, scratch, workspace, language)


@pytest.mark.parametrize("user", [CURRENT], ids=str)
@pytest.mark.parametrize("language", ["rust", "python"])
def test_a_toolchain_in_the_callers_home_runs(shutfast, scratch, workspace, language):
    check_language(with_own_toolchains(shutfast), scratch, workspace, language)


def test_code_on_stdin_is_python_unless_told_otherwise(shutfast):
    assert shutfast.run("--code", "-", stdin="print(6 * 7)").output == "42\n"
    assert shutfast.run("--code", "-", "--lang", "Bash", stdin="echo $((6 * 7))").output == "42\n"


def test_lang_beats_the_extension_and_python_is_the_default(shutfast, scratch):
    assert shutfast.run("--code", scratch.file("a.py", "echo shell"), "--lang", "sh").output == "shell\n"
    assert shutfast.run("--code", scratch.file("snippet", "print('python')")).output == "python\n"


def test_a_script_reads_the_callers_input(shutfast, scratch):
    script = scratch.file("upper.py", "print(input().upper())")
    assert shutfast.run("--code", script, stdin="word\n").output == "WORD\n"


def test_a_script_does_not_bring_its_folder(shutfast, scratch):
    canary = scratch.canary("src/canary")
    script = scratch.file("src/look.py", f"import os; print(os.path.exists('{canary.path}'))")
    assert shutfast.run("--code", script).output == "False\n"
    assert shutfast.run("--code", script, "--read", script.parent).output == "True\n"


def test_a_script_imports_modules_from_the_workspace(shutfast, scratch, workspace):
    scratch.file("ws/helper.py", "ANSWER = 42")
    script = scratch.file("ws/main.py", "import helper; print(helper.ANSWER)")
    assert printed(shutfast.result("--workspace", workspace, "--code", script)) == "42"


def test_a_traceback_shows_the_line(shutfast, scratch):
    done = shutfast.run("--code", scratch.file("fails.py", "ready = True\nanswer = 1 / 0\n"))
    assert done.status == 1
    assert "line 2" in done.stderr
    assert "answer = 1 / 0" in done.stderr


def test_a_compile_error_is_the_workloads_failure(shutfast, scratch):
    need_program("gcc")
    result = shutfast.result("--code", scratch.file("bad.c", "int main(void) { return undeclared; }"))
    assert ending(result) == ("exited", 1)
    assert "undeclared" in result["stderr"]


def test_the_compiler_is_confined_too(shutfast, scratch):
    need_program("gcc")
    header = scratch.file("outside/answer.h", "#define ANSWER 42")
    script = scratch.file("a.c", f'#include "{header}"\nint main(void) {{ return ANSWER; }}')
    assert "No such file" in shutfast.result("--code", script)["stderr"]
    assert ending(shutfast.result("--code", script, "--read", header)) == ("exited", 42)


def test_empty_code_succeeds(shutfast):
    assert shutfast.run("--code", "-").output == ""


def test_bad_code_options_are_named(shutfast, scratch):
    assert "no-such.py" in shutfast.refusal("--code", "no-such.py")
    assert "a-folder" in shutfast.refusal("--code", scratch.folder("a-folder"))
    assert "cobol" in shutfast.refusal("--code", "-", "--lang", "cobol")
    assert "--code" in shutfast.refusal("--lang", "python", "--", "true")


@pytest.mark.parametrize(("name", "first_line"), [("job", "#!/usr/bin/env bash"), ("job.sh", "")])
def test_a_first_line_or_the_sh_extension_gets_bash(shutfast, scratch, name, first_line):
    script = scratch.file(name, f"{first_line}\n[[ -n $BASH_VERSION ]] && echo bash\n")
    assert printed(shutfast.result("--code", script)) == "bash"


def test_naming_a_file_without_its_folder_gets_a_hint(shutfast, scratch):
    scratch.file("job.py", "print('ran')")
    assert "--workspace ." in shutfast.run("--", "python3", "job.py").stderr
    assert shutfast.run("--workspace", ".", "--", "python3", "job.py").output == "ran\n"
