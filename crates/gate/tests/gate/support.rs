//! Gates to test, and a way to check a table against one.

use shutfast_api::Language;
use shutfast_gate::Gate;
use shutfast_policy::{GateSettings, Preset, Verdict};

pub fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

pub fn gate(default: Verdict, deny: &[&str], ask: &[&str], allow: &[&str]) -> Gate {
    let [deny, ask, allow] = [deny, ask, allow].map(|rules| Some(strings(rules)));
    Gate::new(&GateSettings {
        default: Some(default),
        deny,
        ask,
        allow,
        ..GateSettings::default()
    })
    .unwrap()
}

pub fn denying(rule: &str) -> Gate {
    gate(Verdict::Allow, &[rule], &[], &[])
}

pub fn preset() -> Gate {
    Gate::new(&GateSettings {
        presets: Some(vec![Preset::Destructive]),
        ..GateSettings::default()
    })
    .unwrap()
}

/// Every bash script gets this verdict. All that do not are reported together.
#[track_caller]
pub fn expect(gate: &Gate, verdict: Verdict, scripts: &[&str]) {
    let wrong = |script: &&str| {
        let decision = gate.code(Language::Bash, script);
        (decision.verdict != verdict)
            .then(|| format!("{script:?}: {}, {}", decision.verdict, decision.reason))
    };
    let wrong: Vec<String> = scripts.iter().filter_map(wrong).collect();
    assert!(
        wrong.is_empty(),
        "expected {verdict}:\n{}",
        wrong.join("\n")
    );
}
