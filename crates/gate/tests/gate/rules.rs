//! What a rule matches, and what it leaves alone.

use shutfast_api::Language;
use shutfast_policy::Verdict::{Allow, Ask, Deny};

use crate::support::{denying, expect, gate, preset, strings};

#[test]
fn test_a_rule_matches_any_usual_spelling() {
    let scripts = [
        "rm -r x",
        "rm -r -f x",
        "/bin/rm -fR x",
        "rm --recursive x",
        "rm --rec x",
        "rm x -r",
        "rm -vfr x",
        "'rm' \"-rf\" x",
        "r''m -\\rf x",
        "\\rm -rf x",
        "$'\\x72m' -rf x",
        "r\\\nm -rf x",
        "rm\t-rf\tx",
        "A=1 rm -rf x",
        ">log 2>&1 rm -rf x",
        "rm >log -rf x",
        "\"$dir/rm\" -rf x",
        "rm -rf \"$x\"",
    ];
    expect(&denying("rm -r"), Deny, &scripts);
}

#[test]
fn test_a_rule_matches_anywhere_in_a_script() {
    let scripts = [
        "true;rm -rf x",
        "true && rm -rf x",
        "false || rm -rf x",
        "ls | rm -rf x",
        "ls & rm -rf x",
        "(rm -rf x)",
        "{ rm -rf x; }",
        "! rm -rf x",
        "echo $(rm -rf x)",
        "echo \"`rm -rf x`\"",
        "cat <(rm -rf x)",
        "a=$(rm -rf x)",
        "a=(b $(rm -rf x))",
        "echo ${a:-$(rm -rf x)}",
        "echo $(( $(rm -rf x) ))",
        "ls >$(rm -rf x)",
        "[[ -n $(rm -rf x) ]]",
        "f() { rm -rf x; }",
        "function f { rm -rf x; }",
        "if a; then b; elif c; then d; else rm -rf x; fi",
        "while a; do rm -rf x; done",
        "for a in b; do rm -rf x; done",
        "case a in b|c) rm -rf x;; esac",
        "cat <<E\n$(rm -rf x)\nE",
        "cat <<E\nE\nrm -rf x",
        "echo a#b; rm -rf x",
        "# a \\\nrm -rf x",
        "trap 'rm -rf x' EXIT",
        "eval 'rm -rf x'",
        "rm -rf x; if",
    ];
    expect(&denying("rm -r"), Deny, &scripts);
}

#[test]
fn test_a_rule_matches_through_wrappers() {
    let scripts = [
        "env rm -rf x",
        "/usr/bin/env -i -u B A=1 rm -rf x",
        "env -S 'rm -rf x'",
        "ls | xargs rm -rf",
        "xargs -0 -n 1 rm -r",
        "xargs -I {} rm -r {}",
        "timeout 5 rm -rf x",
        "timeout -s KILL 5 rm -rf x",
        "nice -n 5 rm -rf x",
        "nice -5 rm -rf x",
        "nohup setsid stdbuf -oL rm -rf x",
        "time -p rm -rf x",
        "command rm -rf x",
        "exec rm -rf x",
        "sudo -u root -- rm -rf x",
        "busybox rm -rf x",
        "flock lock rm -rf x",
        "flock lock -c 'rm -rf x'",
        "watch -n 1 'rm -rf x'",
        "su -c 'rm -rf x'",
        "find . -exec rm -rf {} +",
        "find . -exec ls {} \\; -execdir rm -r {} \\;",
        "xvfb-run -a rm -r x",
        "setarch \"$(uname -m)\" -R rm -r x",
        "setarch -R rm -r x",
        "linux32 linux64 --3gb rm -r x",
        "valgrind -q --tool=none rm -r x",
        "numactl -N 0 --membind 0 -l rm -r x",
        "eatmydata chronic faketime -f +1d rm -r x",
    ];
    expect(&denying("rm -r"), Deny, &scripts);
}

#[test]
fn test_a_rule_matches_in_code_handed_to_a_shell() {
    let scripts = [
        "sh -c 'rm -rf x'",
        "bash -lc 'rm -rf x'",
        "bash -euo pipefail -c 'rm -rf x'",
        "zsh -c 'rm -rf x'",
        "sh -c \"bash -c 'env rm -rf x'\"",
        "sh -c \"rm -rf $x\"",
        "find . -exec sh -c 'rm -r \"$1\"' _ {} \\;",
        "bash <<E\nrm -rf x\nE",
        "sh <<'E'\nrm -rf x\nE",
        "bash -s a <<-E\n\trm -rf x\n\tE",
        "<<E env bash\nrm -rf x\nE",
        "bash <<E\necho \\$(rm -rf x)\nE",
        "bash <<< 'rm -rf x'",
        "bash <<A <<B\nls\nA\nrm -rf x\nB",
        "bash <<A 3<<B\nrm -rf x\nA\nls\nB",
        "bash /dev/stdin <<E\nrm -rf x\nE",
        "cat <<E | sh\nrm -rf x\nE",
        "echo 'rm -rf x' | bash",
        "printf 'ls\\nrm -rf x\\n' | sh",
    ];
    expect(&denying("rm -r"), Deny, &scripts);
}

#[test]
fn test_sh_is_read_as_both_dash_and_bash() {
    let gate = denying("rm -r");
    for script in [
        "echo &>log rm -rf x",
        "[[ a || rm -rf x ]]",
        "echo $'\\'; rm -rf x #'",
    ] {
        assert_eq!(gate.code(Language::Sh, script).verdict, Deny, "{script}");
        assert_eq!(gate.code(Language::Bash, script).verdict, Allow, "{script}");
    }
    assert_eq!(gate.code(Language::Sh, "$'\\x72m' -rf x").verdict, Deny);
}

#[test]
fn test_a_mention_is_not_a_match() {
    let scripts = [
        "echo \"rm -rf x\"",
        "echo rm -rf x",
        "echo '$(rm -rf x)'",
        "echo \\`rm -rf x\\`",
        "ls # rm -rf x",
        "grep -r 'rm -r' .",
        "git commit -m 'rm -rf x'",
        "cat <<E\nrm -rf x\nE",
        "cat <<'E'\n$(rm -rf x)\nE",
        "echo 'rm -rf x' | cat",
        "a='rm -rf x'",
        "rm x",
        "rm -f x; ls -r",
        "rm -- -r",
        "rm ./-r",
        "rm --force x",
        "farm -r x",
        "rmdir -r x",
        "command -v rm -r",
        "sh -c 'echo rm -rf x'",
        "sh -c ls 'rm -rf x'",
        "env echo rm -rf x",
        "case a in rm) ls -r;; esac",
        "bash <<E\necho 'rm -rf x'\nE",
    ];
    expect(&denying("rm -r"), Allow, &scripts);
}

#[test]
fn test_rules_match_subcommands_flags_and_patterns() {
    let table: [(&str, &[&str], &[&str]); 6] = [
        (
            "git push",
            &["git push", "git -C a -c b=c push origin"],
            &["git log --grep push", "git pull"],
        ),
        (
            "git push -f",
            &["git push --force", "git push -uf origin"],
            &["git push", "git fetch -f"],
        ),
        (
            "rm -rf",
            &["rm -f -R x", "rm --force --recursive x"],
            &["rm -r x", "rm -f x"],
        ),
        (
            "pip* install",
            &["pip3 -q install a", "/opt/bin/pip install a"],
            &["pip list"],
        ),
        (
            "curl -X=POST",
            &["curl -X POST a", "curl -sXPOST a", "curl --request=POST a"],
            &["curl -X GET a"],
        ),
        (
            "cat /etc/*",
            &["cat a /etc/hosts", "cat //tmp/../etc/hosts"],
            &["cat etc/hosts"],
        ),
    ];
    for (rule, matching, others) in table {
        expect(&denying(rule), Deny, matching);
        expect(&denying(rule), Allow, others);
    }
}

#[test]
fn test_deny_comes_before_ask_allow_and_default() {
    for default in [Allow, Ask, Deny] {
        let gate = gate(default, &["git push -f"], &["git push"], &["git"]);
        expect(
            &gate,
            Deny,
            &["git push -f", "git status; git push; git push -f"],
        );
        expect(&gate, Ask, &["git push", "git status; git push"]);
        expect(&gate, Allow, &["git status"]);
        expect(&gate, default, &["ls", "git status | wc", ""]);
    }
}

#[test]
fn test_an_allow_rule_covers_only_what_it_spells() {
    let gate = gate(Deny, &[], &[], &["ls", "git status", "env", "cat docs/*"]);
    expect(
        &gate,
        Allow,
        &[
            "ls -l \"$a\"",
            "git status -s && ls",
            "env A=1 ls",
            "cat docs/a",
        ],
    );
    let scripts = [
        "./ls",
        "/tmp/ls",
        "\"$a/ls\"",
        "lsof",
        "ls; id",
        "ls $(id)",
        "env id",
        "git -c a=b status",
        "git $a",
        "cat docs/../a",
        "ls() { id; }; ls",
        "PATH=. ls",
    ];
    expect(&gate, Deny, &scripts);
}

#[test]
fn test_argv_meets_the_same_rules() {
    let table: [(&[&str], _); 7] = [
        (&["/bin/rm", "-fR", "x"], Deny),
        (&["env", "timeout", "5", "rm", "-r", "x"], Deny),
        (&["sh", "-c", "true;rm -rf x"], Deny),
        (&["bash"], Ask),
        (&["echo", "a;", "rm", "-rf", "$(rm -rf x)"], Allow),
        (&["rm", "*", "$a"], Allow),
        (&[], Allow),
    ];
    for (argv, verdict) in table {
        assert_eq!(
            denying("rm -r").command(&strings(argv)).verdict,
            verdict,
            "{argv:?}"
        );
    }
}

#[test]
fn test_the_destructive_preset() {
    let destructive = [
        "rm -rf /",
        "find . -delete",
        "mkfs.ext4 /dev/sda1",
        "mkfs -t xfs a",
        "dd if=/dev/zero of=/dev/sda",
        "dd if=/dev/nvme0n1 of=a",
        "shutdown -h now",
        "/sbin/reboot",
        "poweroff",
        "halt",
        "init 0",
        "systemctl --force reboot",
        "sudo ls",
        "su",
        "kill -9 1",
        "kill -KILL 1",
        "kill -s SIGKILL 1",
        "kill -n 9 1",
        "pkill --signal=kill a",
        "killall a",
        ":(){ :|:& };:",
        "f() { f | f; }; f",
        "function b { while :; do b & done; }; b",
    ];
    let harmless = [
        "rm a",
        "dd if=/dev/zero of=a bs=1M count=1",
        "kill 9",
        "kill -15 9",
        "echo sudo reboot",
        "systemctl status a",
        "find . -name a",
        "echo ':(){ :|:& };:'",
        "walk() { ls \"$1\" | while read -r d; do walk \"$1/$d\"; done; }",
    ];
    expect(&preset(), Deny, &destructive);
    expect(&preset(), Allow, &harmless);
    expect(&denying("curl"), Allow, &["rm -rf /", ":(){ :|:& };:"]);
}

#[test]
fn test_a_refspec_counts_as_the_flag_it_stands_for() {
    for rule in ["git push -f", "git push --force"] {
        let gate = denying(rule);
        expect(
            &gate,
            Deny,
            &[
                "git push origin +main",
                "git push origin -- \"+$a\"",
                "git push --mirror",
            ],
        );
        expect(&gate, Ask, &["git push origin -- \"$a\""]);
        expect(
            &gate,
            Allow,
            &["git push origin a+b :c \"d:$e\"", "git fetch origin +main"],
        );
    }
    expect(&denying("git push -d"), Deny, &["git push origin :main"]);
    expect(&denying("git push -d"), Allow, &["git push origin : +a:b"]);
}
