//! An audit entry in a few words, with links to what it names.

use maud::{Markup, html};
use serde_json::Value;
use shutfast_store::AuditEntry;

use super::show;

const MAX_NAMED_CHANGES: usize = 4;
/// The details that are shown of an event with no wording of its own.
const PLAIN_DETAILS: [&str; 10] = [
    "id",
    "role",
    "profile",
    "protocol",
    "snapshot",
    "forked_from",
    "reason",
    "note",
    "message",
    "expires_at",
];

pub(super) fn event_label(event: &str) -> String {
    let words = event.replace('_', " ");
    let mut letters = words.chars();
    let capital = letters.next().into_iter().flat_map(char::to_uppercase);
    capital.chain(letters).collect()
}

fn plain(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

fn changes(details: &Value) -> String {
    let all = details["changes"].as_array().map_or(&[][..], Vec::as_slice);
    let describe = |change: &Value| {
        let [key, old, new] = ["key", "old", "new"].map(|field| plain(&change[field]));
        let [old, new] = [old, new].map(|value| value.unwrap_or("unset".into()));
        format!("`{}` {old} → {new}", key.unwrap_or_default())
    };
    match all.len() {
        count @ (0 | MAX_NAMED_CHANGES..) => format!("{count} settings changed"),
        _ => all.iter().map(describe).collect::<Vec<_>>().join("; "),
    }
}

/// The parts of the summary. One whose detail is absent is `None`.
fn phrases(entry: &AuditEntry) -> Vec<Option<String>> {
    let details = &entry.details;
    let get = |key: &str| plain(&details[key]);
    let after = |words: &str, key: &str| Some(format!("{words} {}", get(key)?));
    let words = |key: &str| Some(get(key)?.replace('_', " "));
    match entry.event.as_str() {
        "run_started" | "run_denied" | "approval_requested" => {
            vec![
                get("kind"),
                after("from", "source"),
                after("profile", "profile"),
                get("reason"),
            ]
        }
        "run_finished" => {
            let ending = match details["outcome"].as_str() {
                Some("exited") => after("exit", "exit_code"),
                _ => words("outcome"),
            };
            let took = details["duration_ms"].as_i64().map(show::duration);
            vec![
                ending
                    .zip(took)
                    .map(|(ending, took)| format!("{ending} after {took}")),
            ]
        }
        "audit_trimmed" => vec![after("entries removed through number", "through")],
        "run_signaled" => vec![get("signal")],
        "port_opened" => vec![after("port", "port")],
        "run_failed" => vec![get("message")],
        "runs_listed" => vec![Some("looked at the list of runs".into())],
        "refused" => {
            let skipped = details["skipped"].as_u64().filter(|count| *count > 0);
            let skipped = skipped.map(|count| format!("after {count} more that were only counted"));
            vec![
                get("route").map(|route| format!("`{route}`")),
                words("code"),
                skipped,
            ]
        }
        "network_allowed" | "network_blocked" => {
            let address = get("host").zip(get("port"));
            vec![
                address.map(|(host, port)| format!("`{host}:{port}`")),
                get("reason"),
            ]
        }
        "config_changed" | "config_unchanged" => vec![after("at", "on"), Some(changes(details))],
        _ => PLAIN_DETAILS
            .iter()
            .map(|&key| match key {
                "id" | "snapshot" => get(key).map(|id| format!("`{id}`")),
                "reason" | "note" | "message" => get(key),
                _ => after(&key.replace('_', " "), key),
            })
            .collect(),
    }
}

pub(super) fn summary(entry: &AuditEntry) -> Markup {
    let phrases: Vec<_> = phrases(entry).into_iter().flatten().collect();
    // A run that the gate denied has no record to link to.
    let has_run = entry.event != "run_denied";
    let links: Vec<_> = [
        ("runs", "run"),
        ("approvals", "approval"),
        ("sandboxes", "sandbox"),
    ]
    .into_iter()
    .filter(|(_, key)| has_run || *key != "run")
    .filter_map(|(section, key)| Some(show::short_link_to(section, entry.details[key].as_str()?)))
    .collect();
    html! {
        @if phrases.is_empty() && links.is_empty() { span.quiet { "details" } }
        (show::prose(&phrases.join(", ")))
        @for link in links { " " (link) }
    }
}
