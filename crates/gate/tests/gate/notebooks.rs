//! Shell lines and magics in Python code.

use shutfast_api::{Code, Language};
use shutfast_gate::{Gate, NotebookCode};
use shutfast_policy::{GateSettings, Verdict};

use crate::support::{denying, gate};

fn parsed(source: &str) -> NotebookCode {
    let code = NotebookCode::parse(source.as_bytes()).unwrap();
    code.unwrap_or_else(|| panic!("{source:?} was taken for plain Python"))
}

fn scripts(source: &str) -> Vec<String> {
    let scripts = parsed(source).scripts;
    scripts.into_iter().map(|(_, script)| script).collect()
}

#[track_caller]
fn expect(gate: &Gate, verdict: Verdict, cells: &[&str]) {
    for cell in cells {
        let decision = gate.notebook(&parsed(cell));
        assert_eq!(decision.verdict, verdict, "{cell:?}: {}", decision.reason);
    }
}

#[test]
fn test_python_is_left_alone() {
    for source in [
        "a = '''\n!ls\n%time\n'''",
        "a = \"\"\"\\\"\"\"\n!ls\n\"\"\"",
        "a = 'b\\\n!ls'",
        "a = (7\n%b\n!= 3)",
        "a = 7 \\\n%b",
        "a = 7 \\\r\n%b",
        "# a = !ls",
        "a = 1 # it's\nb = '''\n!ls'''",
        "print('a = !ls', f'{a=!r}', f'{a = !s:#>{b}}')",
        "a = f\"{b[\"#\"]}\" + f'{'''\n!ls'''}'",
        "a = f'{b\n%c}'",
        "a = f'{b:\"^9}' + '''\n!ls'''",
        "a = f'{{' + rf'\\{b}' + '''\n!ls'''",
        "a = b if'{'else '''\n!ls'''",
        "a %= b; a != b; a == b",
        "pip = 1\npip . install\npip in a",
        "é = 'é\\é' # why?",
    ] {
        let code = NotebookCode::parse(source.as_bytes()).unwrap();
        assert!(code.is_none(), "{source:?}: {code:?}");
    }
}

#[test]
fn test_every_way_to_write_shell_code_is_judged() {
    let cells = [
        "!rm -r a",
        "! rm -r a",
        "!!rm -r a",
        "if a:\n\t!rm -r a",
        "\u{feff}!rm -r a",
        "a = 1\r!rm -r a\r",
        "!rm \\\r\n  -r a",
        "a = !rm -r a",
        "a, b[c == 1] =!rm -r a",
        "a = %sx rm -r a",
        "a = f'{{'\n!rm -r a",
        "%rm -r a",
        "%ls a; rm -r a",
        "%pip list && rm -r a",
        "pip list -v; rm -r a",
        "%system rm -r a",
        "%time !rm -r a",
        "%timeit -n 1 -r1 a = !rm -r a",
        "%%time\n%%capture\n!rm -r a",
        "%%timeit !rm -r a\npass",
        "# first\n\n%%bash\nrm -r a",
        "%%sh\nrm -r a",
        "%%!\nrm -r a",
        "%%bash --out a --no-raise-error\nrm -r a",
        "%%bash -s -- {a}\nrm -r a",
        "%%script /bin/dash\nrm -r a",
        "%%script rm -r a\n",
        "!rm -r {a}",
    ];
    expect(&denying("rm -r"), Verdict::Deny, &cells);
    expect(&denying("mkfs"), Verdict::Allow, &cells);
}

#[test]
fn test_text_that_is_not_run_is_not_judged() {
    let cells = [
        "%%writefile a.sh\n!rm -r a",
        "%%script cat\nEND_\nrm -r a\nEND_____\nrm -r a",
        "%%time\na = '''\n!rm -r a'''",
    ];
    expect(&denying("rm -r"), Verdict::Allow, &cells);
}

#[test]
fn test_a_value_is_an_unknown_word() {
    let gate = denying("rm -r");
    let unknown = ["!rm {a}", "!rm $a", "%rm {a} b", "!{a}", "!$a", "!{a} b"];
    expect(&gate, Verdict::Ask, &unknown);
    expect(&gate, Verdict::Ask, &["%env BASH_ENV=a", "%env {a}=b"]);
    let harmless = [
        "!rm -- {a}",
        "!rm '{a}'",
        "!rm \"$a\"",
        "!echo {a} $b",
        "!rm a.{o,so}",
        "%env A=b",
        "%env BASH_ENV",
    ];
    expect(&gate, Verdict::Allow, &harmless);
}

#[test]
fn test_the_shells_own_braces_and_dollars_stay() {
    for line in [
        "awk '{print $1}' a",
        "awk '{print}' a",
        "find . -exec ls {} +",
        "echo ${HOME} $1 $$ \\$a '$a' {1..3} a{b,c}",
        "{ ls; ls; }",
        r#"echo '{"a": {"b": 1}}' "{\"a\": 1}""#,
    ] {
        assert_eq!(scripts(&format!("!{line}")), [line]);
    }
    assert_eq!(scripts("!echo {{a}} $$b ${{c}}"), ["echo {a} $b ${c}"]);
}

#[test]
fn test_lines_keep_their_numbers() {
    let python = parsed("!a \\\n b\nif c:\n    d = %pwd\n    e?\nlast").python;
    let lines: Vec<_> = python.lines().collect();
    assert_eq!((lines[1], lines[2], lines[5]), ("", "if c:", "last"));
    assert!(lines[3].starts_with("    d = __notebook__."), "{python}");
}

#[test]
fn test_settings_about_shells_and_languages_apply() {
    let with = |shell, languages: &[Language]| {
        let settings = GateSettings {
            shell: Some(shell),
            languages: Some(languages.to_vec()),
            ..GateSettings::default()
        };
        Gate::new(&settings).unwrap()
    };
    let both = [Language::Python, Language::Bash];
    for gate in [with(false, &both), with(true, &both[..1])] {
        assert!(gate.restricts_shell());
        expect(&gate, Verdict::Deny, &["!ls", "%pip list", "%%bash\nls"]);
        expect(&gate, Verdict::Allow, &["%time 1", "%cd a"]);
    }
    expect(&with(true, &both), Verdict::Allow, &["!ls"]);
    expect(&with(true, &both), Verdict::Deny, &["%%sh\nls"]);
    expect(&with(true, &both[1..]), Verdict::Deny, &["!ls"]);
    assert!(!gate(Verdict::Allow, &[], &[], &[]).restricts_shell());
}

#[test]
fn test_an_allowed_shell_line_does_not_allow_the_python_around_it() {
    let gate = gate(Verdict::Deny, &[], &[], &["ls"]);
    expect(&gate, Verdict::Deny, &["!ls\nimport os", "!ls {a}"]);
}

#[test]
fn test_sizes_are_limited() {
    for source in [
        "!a\n".repeat(10_001),
        format!("!{}", "{a}".repeat(10_001)),
        format!("!{}", "a".repeat(129 << 10)),
        "%%time\n".repeat(5),
    ] {
        let error = NotebookCode::parse(source.as_bytes()).unwrap_err();
        assert_eq!(error.code, Code::TooLarge);
    }
    let large = format!("!echo {}\n", "a".repeat(100 << 10)).repeat(11);
    let decision = denying("rm").notebook(&parsed(&large));
    assert_eq!(decision.verdict, Verdict::Deny);
}

#[test]
fn test_no_text_makes_the_scanner_panic() {
    let pieces: Vec<_> = "!|%|%%|time |bash|=|\n|\\|'|\"|'''|f|{|}|$|(|)|#|?|é|:|.| |-n|a"
        .split('|')
        .collect();
    let mut state = 1_u64;
    for _ in 0..30_000 {
        let mut source = String::new();
        for _ in 0..10 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            source.push_str(pieces[(state >> 33) as usize % pieces.len()]);
        }
        if let Ok(Some(code)) = NotebookCode::parse(source.as_bytes()) {
            assert!(code.python.lines().count() <= source.lines().count());
        }
    }
}
