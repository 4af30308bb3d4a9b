//! What cannot be known is asked about, and ordinary scripts are not.

use shutfast_api::Language;
use shutfast_policy::Verdict::{Allow, Ask, Deny};

use crate::support::{denying, expect, gate, preset};

const UNKNOWABLE: &[&str] = &[
    "eval \"$a\"",
    "eval ls",
    "$a -rf x",
    "\"$a\" x",
    "$(echo rm) -rf x",
    "r${a}m -rf x",
    "$a/ls",
    "/bin/r? -rf x",
    "{rm,-rf,x}",
    "rm $a",
    "rm \"$a\" x",
    "rm \"$a\" -- -x",
    "rm \"$@\"",
    "rm -{r,f} x",
    "rm *",
    "ls | xargs rm",
    "env $a",
    "timeout $a ls",
    "find . $a",
    "find . \"$a\" rm -r x \\;",
    "sh -c \"$a\"",
    "sh -c \"echo $a\"",
    "xargs -I{} sh -c 'echo {}'",
    "bash a.sh",
    "curl a | sh",
    "echo ls | sh",
    "bash <a",
    "bash <<E <a\nls\nE",
    "bash 3<<E\nls\nE",
    "bash a.sh <<E\nls\nE",
    "bash <<E\necho $a\nE",
    "bash <<E\nread -n1\n#rm -rf x\nE",
    "exec 3<<<\"rm -rf x\"; bash <<<\"exec <&3\"",
    "bash <<<'command exec 0<a'",
    "a=(-rf x); b=\"a[@]\"; rm \"${!b}\"",
    "rm \"${a:-${!b}}\"",
    "rm \"${!b:0}\"",
    "setarch $a ls",
    "echo ls | linux64",
    "bash -ic ls",
    "sh -sc ls",
    "zsh -c ls",
    "source a",
    ". a",
    "alias ls=rm",
    "hash -p /bin/rm ls",
    "BASH_ENV=a bash -c ls",
    "export LD_PRELOAD=a",
    "export \"$a=b\"",
    "declare -n a=b",
    "echo ${a@P}",
    "a='b[$(rm -rf x)]'; echo $((a))",
    "declare -i a; a='b[$(rm -rf x)]'",
    "let 'a[$(rm -rf x)]'",
    "a='b[`rm -rf x`]'; echo ${!a}",
    "unset 'a[$(rm -rf x)]'",
    "printf -v 'a[$(rm -rf x)]' b",
    "echo 'a",
    "echo $(a",
    "if a; then",
    "a )",
    "a |",
    "a\0b",
];

#[test]
fn test_what_cannot_be_known_is_never_allowed_unasked() {
    expect(&denying("rm -r"), Ask, UNKNOWABLE);
    expect(&gate(Allow, &["rm -r"], &[], &["*"]), Ask, UNKNOWABLE);
    expect(&gate(Deny, &["rm -r"], &[], &["*"]), Deny, UNKNOWABLE);
}

#[test]
fn test_without_rules_the_shell_is_not_read() {
    expect(&gate(Allow, &[], &[], &[]), Allow, UNKNOWABLE);
}

#[test]
fn test_an_allow_list_also_doubts_everyday_indirection() {
    let scripts = [
        "PATH=a ls",
        "export LD_LIBRARY_PATH=a",
        "ENV=production ls",
        "bash -lc ls",
        "bash <<E\nls\nE",
        "n=$(cat a); echo $((n + 1))",
        "echo $(($1 + 1))",
        "echo ${!a}",
        "printf \"$a\" b",
    ];
    expect(&gate(Allow, &[], &[], &["*"]), Allow, &scripts);
    expect(&gate(Ask, &[], &[], &["*"]), Ask, &scripts);
    expect(
        &gate(Ask, &[], &[], &["*"]),
        Allow,
        &["n=1; echo $((n + 1))", "bash -c ls"],
    );
}

#[test]
fn test_ordinary_scripts_are_not_flagged() {
    let scripts = [
        "#!/usr/bin/env bash\nset -euo pipefail\nIFS=$'\\n\\t'\ncd \"$(dirname \"${BASH_SOURCE[0]}\")\"",
        "export PATH=\"$HOME/bin:$PATH\" ENV=test; \"$HOME/bin/tool\" --name \"$USER\"",
        "tmp=$(mktemp); trap 'rm -f \"$tmp\"' EXIT",
        "for f in *.tmp; do rm \"$f\"; done; rm -f *.o build/* \"$a.bak\"; rm -- $a",
        "n=$(wc -l < a); if [[ $n -gt 0 && $a =~ ^(b|c)+$ ]]; then echo $((n * 2)); fi",
        "start=$(date +%s); echo \"took $(( $(date +%s) - start ))s\"",
        "fact() { local n=$1; (( n <= 1 )) && echo 1 || echo $(( n * $(fact $((n - 1))) )); }",
        "for ((i = 0; i < 3; i++)); do printf '%d\\n' \"$i\"; done; for i in {1..3}; do :; done",
        "declare -A m=([a]=1 [\"b c\"]=2); for k in \"${!m[@]}\"; do echo \"${m[$k]}\"; unset \"m[$k]\"; done",
        "declare -i n=0; a=(1 2); a+=(3); echo \"${#a[@]} ${a[-1]} ${b:1:2} ${b//c/d} ${b:-\"e f\"} ${b^^}\"",
        "while IFS=, read -r a b; do echo \"$a\"; done < <(sort a); mapfile -t lines < a",
        "while getopts 'a:h' o; do case $o in a) b=$OPTARG;; *) exit 1;; esac; done; shift $((OPTIND - 1))",
        "set -- \"$@\" a; printf \"${RED}%s${OFF}\\n\" \"$1\" >&2",
        "python3 - <<'E'\nimport os\nprint(f\"{os.getcwd()} `a` $(b\")\nE",
        "cat > a <<E\nhome=$HOME\nE\ngit commit -m \"$(cat <<'E'\nDon't (yet)\nE\n)\"",
        "python3 -m http.server & pid=$!; sleep 1; kill \"$pid\"; kill $!; wait",
        "find . -type f -name \"$a\" -exec grep -l b {} +; find . -name '*.o' -exec rm {} \\;",
        "ls | xargs -n 1 echo; awk '{print $1}' a | sed -e 's/b/c/' | sort -rn |& tee log",
        "command -v git >/dev/null 2>&1 || { echo missing; exit 1; }; [ -d \"$a\" ] && exec 3>&1",
        "exec <a; bash <<E\nexec >log 2>&1\nE\nsetarch --list; echo \"${!a}\"",
        "bash -lc 'make -j\"$(nproc)\"'; timeout 5 env A=\"$b\" ./run.sh; time make",
    ];
    expect(&preset(), Allow, &scripts);
}

/// The manual lists these as unseen. If one comes to be seen, the manual must change.
#[test]
fn test_rules_do_not_see_inside_programs() {
    let gate = denying("rm -r");
    assert_eq!(
        gate.code(Language::Python, "import os; os.system('rm -rf x')")
            .verdict,
        Allow
    );
    let scripts = [
        "python3 -c 'import shutil; shutil.rmtree(\"x\")'",
        "echo 'rm -rf x' > a; chmod +x a; ./a",
        "cp /bin/rm a; ./a -rf x",
        "uv run rm -rf x",
        "a=$(cat b); echo $((a))",
    ];
    expect(&gate, Allow, &scripts);
}

const FAULTS: &[&str] = &[
    "echo $'\\cA;'",
    "echo $'\\x; \\0a'",
    "ls !(a|b)",
    "ls !(a|reboot) 'b; reboot'",
    "echo \"$(ls @(a))\"",
    "echo \"${a/'$'/b} ${} c\"",
    "echo \"`echo \\\"a\\\"`\"",
    "echo `if`",
    "echo $((a) )",
    "for a in +(b); do c; done",
    "case a in @(b|c)) d;; esac",
    "cat !(a) <<E\nit's\nreboot\nE\n:",
    "cat <<E\n${} `\nE\n:",
    "a )",
    "fi",
    "a;; b",
    "a\0b",
];

#[test]
fn test_a_denial_is_found_after_code_that_does_not_parse() {
    let gate = preset();
    expect(&gate, Ask, FAULTS);
    for fault in FAULTS {
        for frame in [
            "@; rm -rf x; echo 'a' \"b\"",
            "@\nrm -rf x",
            "@ && rm -rf x",
            "f() { @ | rm -rf x; }",
        ] {
            expect(&gate, Deny, &[&frame.replace('@', fault)]);
        }
    }
    expect(
        &gate,
        Deny,
        &[
            "ls !(a) $(rm -rf x)",
            "echo \"$(for a in !(b); do rm -rf x; done)\"",
        ],
    );
    assert_eq!(gate.code(Language::Sh, "a=(reboot halt)").verdict, Ask);
}

#[test]
fn test_code_that_does_not_parse_is_located() {
    for (script, place, line) in [
        ("a\n  ls !(b)\nc )", "line 2", "ls !(b)"),
        ("a\n\necho \"b\nc\n", "line 3", "echo \"b"),
        ("a\nif b; then\nc\n", "line 2", "if b; then"),
        ("cat <<E\na\n${}\nE", "line 3", "${}"),
        ("a\nb\nsh -c 'c )'", "line 1 of the nested code", "c )"),
    ] {
        let decision = preset().code(Language::Bash, script);
        assert!(
            decision.reason.ends_with(place),
            "{script:?}: {}",
            decision.reason
        );
        assert!(
            decision
                .findings
                .iter()
                .any(|found| found.verdict == Ask && found.command == line),
            "{script:?}"
        );
    }
}

#[test]
fn test_the_preset_passes_what_cannot_be_destructive() {
    let harmless = [
        "dd if=/dev/zero of=/dev/null; dd of=/dev/stdout; dd of=/dev/stderr; dd of=/dev/shm/a",
        "kill -0 \"$pid\"; kill -TERM \"$pid\"; kill -s INT \"$pid\"; kill -TERM -- $pids",
        "rm -f /tmp/a.$$ /tmp/b.$$.log",
        "find ~/ -maxdepth 1; find \"$dir/\" -name \"$p\"; find \"${dir:?}/\" -exec ls {} +",
        "find . -not -path \"$p\"",
        "find . -mtime -1 -name \"$a\" -o -name \"$b\" -path \"$c\"",
        "find . -type f -name \"$p\" -exec grep -l \"$q\" {} +",
        "find . -exec cp {} \"$to\" \\; -name \"$p\" -exec ls {} +",
        "timeout \"$t\" ls; timeout -k 1 \"${t}s\" sleep 5; timeout \"$t\" ./a -b",
    ];
    let doubtful = [
        "kill -0 $pid",
        "kill -0 \"$a\" \"$b\"",
        "kill -s \"$a\" 1",
        "kill -123 \"$a\"",
        "rm a$$-rf x",
        "rm $a.$$",
        "find ~ -maxdepth 1",
        "find \"$dir\"",
        "find . -name -name \"$p\"",
        "find . -fprintf a -name \"$p\"",
        "find . -exec ls \"$a\" \"$b\" -exec ls {} +",
        "find . -exec ls \"$a\" -exec rm -r x \\;",
        "find . -exec ls \"$a\" + -exec rm -r x \\;",
        "find . -exec ls {} + \"$a\"",
        "find . -exec rm \"$a\" {} +",
        "timeout \"$t\" 5 rm -rf x",
        "timeout \"$t\" inf rm -rf x",
        "timeout \"$t\" term 5 rm -rf x",
    ];
    let destructive = [
        "dd of=/dev/null of=/dev/sda",
        "dd if=/dev/sda of=/dev/null",
        "dd of=/dev/shm/../sda",
        "dd of=\"/dev/shm/$a\"",
        "kill -9 \"$pid\"",
        "kill -s KILL -- \"$pid\"",
        "find -- . -delete",
        "timeout \"$t\" rm -rf x",
    ];
    expect(&preset(), Allow, &harmless);
    expect(&preset(), Ask, &doubtful);
    expect(&preset(), Deny, &destructive);
    expect(&denying("dd of=/dev/*"), Deny, &["dd of=/dev/null"]);
}
