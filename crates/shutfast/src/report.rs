//! An enforcement report as a table for people.

use shutfast_api::{Enforcement, Feature, Guarantee};

pub fn table(enforcement: &Enforcement) -> String {
    let mut lines = vec![format!(
        "{} back end, isolation {}",
        enforcement.backend, enforcement.isolation
    )];
    lines[0] += if enforcement.warm { ", warm" } else { "" };
    for (guarantee, held) in &enforcement.guarantees {
        lines.push(
            match (held.enforced, enforcement.waived.contains(guarantee)) {
                (true, _) => format!(
                    "  {guarantee:<11} {:<11} {}",
                    held.strength,
                    held.by.join(", ")
                ),
                (false, false) if *guarantee == Guarantee::Cpu => {
                    format!("  {guarantee:<11} no limit set")
                }
                (false, _) => format!("  {guarantee:<11} NOT HELD    waived"),
            },
        );
    }
    let lacking = Feature::ALL
        .iter()
        .filter(|feature| !enforcement.features.contains(feature));
    let lacking: Vec<_> = lacking.map(|feature| feature.name()).collect();
    if !lacking.is_empty() {
        lines.push(format!("  {:<11} {}", "lacks", lacking.join(", ")));
        lines.push(format!(
            "  {:<11} {}",
            "workspace",
            enforcement.workspace.replace('\n', "\\n")
        ));
    }
    let grants = &enforcement.grants;
    for (label, items) in [
        ("reads", &grants.read),
        ("writes", &grants.write),
        ("hides", &grants.hidden),
        ("protects", &grants.protected),
        ("reaches", &grants.hosts),
        ("caveat", &enforcement.caveats),
    ] {
        lines.extend(
            items
                .iter()
                .map(|item| format!("  {label:<11} {}", item.replace('\n', "\\n"))),
        );
    }
    lines.join("\n")
}
