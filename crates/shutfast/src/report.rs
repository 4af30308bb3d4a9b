//! An enforcement report as a table for people.

use shutfast_api::{Enforcement, Feature, Guarantee};

pub fn table(enforcement: &Enforcement) -> String {
    let warm = if enforcement.warm { ", warm" } else { "" };
    let mut lines = vec![format!(
        "{} back end, isolation {}{warm}",
        enforcement.backend, enforcement.isolation
    )];
    for (guarantee, held) in &enforcement.guarantees {
        let status = if held.enforced {
            format!("{:<11} {}", held.strength, held.by.join(", "))
        } else if *guarantee == Guarantee::Cpu && !enforcement.waived.contains(guarantee) {
            "no limit set".into()
        } else {
            "NOT HELD    waived".into()
        };
        lines.push(format!("  {guarantee:<11} {status}"));
    }
    if let Some(held) = &enforcement.cpu_time {
        let status = format!("{:<11} {}", held.strength, held.by.join(", "));
        lines.push(row("cpu_time", &status));
    }
    let lacking = Feature::ALL
        .iter()
        .filter(|feature| !enforcement.features.contains(feature));
    let lacking: Vec<_> = lacking.map(|feature| feature.name()).collect();
    if !lacking.is_empty() {
        lines.push(row("lacks", &lacking.join(", ")));
        lines.push(row("workspace", &enforcement.workspace));
    }
    let grants = &enforcement.grants;
    let ports = grants.ports.iter();
    let ports = ports.map(|published| format!("port {} at {}", published.port, published.address));
    for (label, items) in [
        ("reads", &grants.read),
        ("writes", &grants.write),
        ("hides", &grants.hidden),
        ("protects", &grants.protected),
        ("reaches", &grants.hosts),
        ("publishes", &ports.collect()),
        ("caveat", &enforcement.caveats),
    ] {
        lines.extend(items.iter().map(|item| row(label, item)));
    }
    lines.join("\n")
}

/// A line break in a path is escaped, so that it cannot forge a row.
fn row(label: &str, value: &str) -> String {
    format!("  {label:<11} {}", value.replace('\n', "\\n"))
}
