//! What cannot be known is asked about, and ordinary scripts are not.

use shutfast_policy::Language;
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
    expect(&gate(Ask, &[], &[], &["*"]), Allow, &["n=1; echo $((n + 1))", "bash -c ls"]);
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
        "bash -lc 'make -j\"$(nproc)\"'; timeout 5 env A=\"$b\" ./run.sh; time make",
    ];
    expect(&preset(), Allow, &scripts);
}

/// The manual lists these as unseen. If one comes to be seen, the manual must change.
#[test]
fn test_rules_do_not_see_inside_programs() {
    let gate = denying("rm -r");
    assert_eq!(gate.code(Language::Python, "import os; os.system('rm -rf x')").verdict, Allow);
    let scripts = [
        "python3 -c 'import shutil; shutil.rmtree(\"x\")'",
        "echo 'rm -rf x' > a; chmod +x a; ./a",
        "cp /bin/rm a; ./a -rf x",
        "uv run rm -rf x",
        "a=$(cat b); echo $((a))",
    ];
    expect(&gate, Allow, &scripts);
}
