//! Input that is too deep or too large. The benchmark times the same refusals.

use std::thread;

use shutfast_api::{Code, Language};
use shutfast_gate::Message;
use shutfast_policy::Verdict::{Allow, Deny};

use crate::support::{denying, gate};

/// The stack that the manual promises is enough.
fn on_a_small_stack(work: impl FnOnce() + Send + 'static) {
    thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(work)
        .unwrap()
        .join()
        .unwrap();
}

const NESTINGS: &[(&str, &str)] = &[
    ("( ", " )"),
    ("{ ", "; }"),
    ("echo $(", ")"),
    ("echo \"$(", ")\""),
    ("a=$(", ")"),
    ("a=(\"$(", ")\")"),
    ("cat <(", ")"),
    ("cat <<<\"$(", ")\""),
    ("cat >&\"$(", ")\""),
    ("${a:-", "}"),
    ("\"${a:-", "}\""),
    ("$((", "))"),
    ("${a[", "]}"),
    ("$[", "]"),
    ("if ", "; then a; fi"),
    ("while a; do ", "; done"),
    ("case a in a) ", ";; esac"),
    ("[[ a =~ \"$(", ")\" ]]"),
    ("f() ", ""),
    ("! ", ""),
    ("time ", ""),
    ("env ", ""),
    ("eval ", ""),
    ("find -exec ", ""),
    ("sh <<E\n", ""),
    ("cat <<E\n$(", ""),
];

#[test]
fn test_deep_nesting_is_refused_on_a_small_stack() {
    on_a_small_stack(|| {
        let gate = denying("rm -r");
        for (open, close) in NESTINGS {
            for script in [
                format!("{}a{}", open.repeat(40), close.repeat(40)),
                open.repeat(20_000),
            ] {
                let decision = gate.code(Language::Bash, &script);
                assert_eq!(decision.verdict, Deny, "{open}");
                assert!(
                    decision.reason.contains("the limit is"),
                    "{open}: {}",
                    decision.reason
                );
            }
        }
        assert_eq!(gate.command(&vec!["env".into(); 20_000]).verdict, Deny);
        assert_eq!(
            gate.code(
                Language::Bash,
                &format!("{}a{}", "( ".repeat(32), " )".repeat(32))
            )
            .verdict,
            Allow
        );
    });
}

/// A parser that tried each reading in turn would take 2^30 steps on these, and never return.
#[test]
fn test_ambiguous_nesting_is_not_retried() {
    for open in ["$((", "((", "$( (", "a[$(", "${a:-$((", "function f ( "] {
        let script = format!("{}a{}", open.repeat(30), " ) ".repeat(30));
        assert_ne!(
            denying("rm -r").code(Language::Sh, &script).verdict,
            Allow,
            "{open}"
        );
    }
    // Each level differs between the dialects, so both readings lead to the next.
    let wrap = |inner: String, level| format!("sh -s <<'E{level}' &>a b\n{inner}\nE{level}");
    let doubling = (0..30).fold("a".into(), wrap);
    assert!(
        denying("rm -r")
            .code(Language::Sh, &doubling)
            .reason
            .contains("too much")
    );
}

#[test]
fn test_a_huge_script_is_refused_where_rules_exist() {
    for script in [
        "echo a\n".repeat(700_000),
        "a;".repeat(400_000),
        "a ".repeat(400_000),
    ] {
        let decision = denying("rm -r").code(Language::Bash, &script);
        assert_eq!(decision.verdict, Deny);
        assert!(
            decision.reason.contains("the limit is"),
            "{}",
            decision.reason
        );
        assert_eq!(
            gate(Allow, &[], &[], &[])
                .code(Language::Bash, &script)
                .verdict,
            Allow
        );
        assert_eq!(
            denying("rm -r").code(Language::Python, &script).verdict,
            Allow
        );
    }
    assert_eq!(
        denying("rm -r")
            .command(&["echo".into(), "a".repeat(2 << 20)])
            .verdict,
        Deny
    );
    assert_eq!(
        denying("rm -r")
            .code(Language::Bash, &"echo a | wc && ls\n".repeat(10_000))
            .verdict,
        Allow
    );
}

#[test]
fn test_a_huge_or_deep_message_is_refused() {
    on_a_small_stack(|| {
        let block = "```sh\na\n```\n";
        let stairs: String = (0..200)
            .map(|depth| format!("{}- a\n", "  ".repeat(depth)))
            .collect();
        let (long, marked) = ("a".repeat(17 << 20), "a*".repeat(1_100_000));
        for text in [
            long,
            marked,
            block.repeat(101),
            ">".repeat(100_000),
            "1. ".repeat(100_000),
            stairs,
        ] {
            assert_eq!(Message::parse(&text).unwrap_err().code, Code::TooLarge);
        }
        for (open, close) in [("*a ", " a*"), ("![", "](a)"), ("<a>", "</a>")] {
            let text = format!(
                "{}{}\n\n{}",
                open.repeat(20_000),
                close.repeat(20_000),
                block.repeat(100)
            );
            assert_eq!(Message::parse(&text).unwrap().blocks.len(), 100);
        }
        let code = "print('hello')\n".repeat(340_000);
        assert!(Message::parse(&format!("```py\n{code}```")).unwrap().blocks[0].code == code);
    });
}

#[test]
fn test_matching_is_paid_for() {
    let with = |rule: &str, count: usize, list: usize| {
        let rules: Vec<String> = (0..count)
            .map(|n| rule.replace('@', &n.to_string()))
            .collect();
        let mut lists = [vec![], vec![], vec![]];
        lists[list] = rules.iter().map(String::as_str).collect();
        gate(Allow, &lists[0], &lists[1], &lists[2])
    };
    let long = "a".repeat(500_000);
    for (gate, script) in [
        (with("a b@", 500, 0), "a ".repeat(100_000)),
        (with("a --b@", 500, 1), format!("a {long}")),
        (with("*b@", 500, 0), long.clone()),
        (with("a b@", 500, 2), format!("a {long}")),
        (with("b@", 5000, 0), "a;".repeat(20_000)),
    ] {
        let decision = gate.code(Language::Bash, &script);
        assert_eq!(decision.verdict, Deny);
        assert!(
            decision.reason.contains("this many rules"),
            "{}",
            decision.reason
        );
    }
    let ordinary = "git commit -q -m 'Add a file' src/a.py && ls -l\n".repeat(300);
    for list in 0..3 {
        assert_eq!(
            with("git task@ -f", 500, list)
                .code(Language::Bash, &ordinary)
                .verdict,
            Allow
        );
    }
}
