//! Sources, languages, the environment, bad rules, and how decisions read.

use serde::Deserialize;
use serde::de::value::{Error, MapDeserializer};
use shutfast_api::{Code, Language};
use shutfast_gate::Gate;
use shutfast_policy::GateSettings;
use shutfast_policy::Verdict::{Allow, Ask, Deny};

use crate::support::{denying, gate, strings};

#[test]
fn test_only_a_listed_source_may_run() {
    let nobody = Gate::new(&GateSettings::default()).unwrap();
    assert_eq!(nobody.source("coder").unwrap_err().code, Code::Denied);
    let gate = Gate::new(&GateSettings {
        sources: Some(strings(&["coder"])),
        ..Default::default()
    })
    .unwrap();
    assert_eq!(gate.source("coder"), Ok(()));
    for source in ["web_surfer", "Coder", "coder ", "coder2", "code", "", "*"] {
        assert_eq!(
            gate.source(source).unwrap_err().code,
            Code::Denied,
            "{source}"
        );
    }
}

#[test]
fn test_a_misspelt_setting_is_an_error() {
    let load =
        |key| GateSettings::deserialize(MapDeserializer::<_, Error>::new([(key, "a")].into_iter()));
    assert!(
        load("denny")
            .unwrap_err()
            .to_string()
            .contains("unknown field `denny`")
    );
}

#[test]
fn test_a_profile_replaces_only_the_keys_it_gives() {
    let base = GateSettings {
        deny: Some(strings(&["a"])),
        ask: Some(strings(&["b"])),
        ..Default::default()
    };
    let merged = GateSettings {
        ask: Some(Vec::new()),
        ..Default::default()
    }
    .over(base);
    assert_eq!(
        (merged.deny, merged.ask),
        (Some(strings(&["a"])), Some(Vec::new()))
    );
}

#[test]
fn test_a_profile_can_forbid_shells() {
    let gate = Gate::new(&GateSettings {
        shell: Some(false),
        ..Default::default()
    })
    .unwrap();
    for (language, verdict) in [
        (Language::Bash, Deny),
        (Language::Sh, Deny),
        (Language::Python, Allow),
    ] {
        assert_eq!(gate.code(language, "a").verdict, verdict, "{language}");
    }
    let table: [(&[&str], _); 5] = [
        (&["sh", "-c", "ls"], Deny),
        (&["env", "/bin/bash", "a.sh"], Deny),
        (&["watch", "ls"], Deny),
        (&["echo", "sh"], Allow),
        (&["env", "ls"], Allow),
    ];
    for (argv, verdict) in table {
        assert_eq!(gate.command(&strings(argv)).verdict, verdict, "{argv:?}");
    }
}

#[test]
fn test_a_profile_can_forbid_languages() {
    let gate = Gate::new(&GateSettings {
        languages: Some(vec![Language::Python]),
        ..Default::default()
    })
    .unwrap();
    for &language in Language::ALL {
        let verdict = if language == Language::Python {
            Allow
        } else {
            Deny
        };
        assert_eq!(gate.code(language, "a").verdict, verdict, "{language}");
    }
}

#[test]
fn test_variables_that_run_code_are_asked_about() {
    for name in ["BASH_ENV", "BASH_FUNC_ls%%", "LD_PRELOAD"] {
        assert_eq!(
            denying("rm -r").environment(&["A", name]).verdict,
            Ask,
            "{name}"
        );
        assert_eq!(
            gate(Allow, &[], &[], &[]).environment(&[name]).verdict,
            Allow,
            "{name}"
        );
    }
    assert_eq!(denying("rm -r").environment(&["PATH"]).verdict, Allow);
    let strict = gate(Deny, &[], &[], &["ls"]);
    assert_eq!(
        (
            strict.environment(&["A"]).verdict,
            strict.environment(&["PATH"]).verdict
        ),
        (Allow, Deny)
    );
}

#[test]
fn test_a_bad_rule_is_refused() {
    for rule in [
        "",
        " ",
        "-r",
        "a | b",
        "echo 'a'",
        "A=1 ls",
        "bin/",
        "a\nb",
        &"a".repeat(257),
    ] {
        let refusal = Gate::new(&GateSettings {
            ask: Some(strings(&[rule])),
            ..Default::default()
        })
        .unwrap_err();
        assert_eq!(refusal.code, Code::InvalidRequest, "{rule}");
        assert!(refusal.message.starts_with("the ask rule"), "{refusal}");
    }
}

#[test]
fn test_a_reason_names_the_rule_and_never_quotes_the_code() {
    let decision = denying("rm -r").code(Language::Bash, "ls; eval secret; rm -fR secret/$a");
    assert!(decision.reason.contains("rm -r"), "{}", decision.reason);
    assert!(
        decision
            .findings
            .iter()
            .all(|finding| !finding.reason.contains("secret"))
    );
    let last = decision.findings.last().unwrap();
    assert_eq!(
        (&*last.command, last.verdict, &last.reason),
        ("rm -fR secret/…", Deny, &decision.reason)
    );
}

#[test]
fn test_joined_decisions_keep_the_strictest() {
    let gate = denying("rm -r");
    let (many, denied) = (
        gate.code(Language::Bash, &"ls\n".repeat(300)),
        gate.code(Language::Bash, "rm -r x"),
    );
    for joined in [many.clone().and(denied.clone()), denied.clone().and(many)] {
        assert_eq!(
            (joined.verdict, &joined.reason, joined.findings.len()),
            (Deny, &denied.reason, 100)
        );
        assert!(joined.findings.contains(&denied.findings[0]));
    }
}
