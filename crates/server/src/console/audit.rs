//! The audit log, newest first.

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use shutfast_api::Error;
use shutfast_store::{AuditEntry, AuditFilter};

use super::layout::AUDIT;
use super::page::PageResult;
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;
use crate::query::Query;

const PAGE_SIZE: u32 = 100;
/// The details that an entry's row shows before it is opened.
const SUMMARY_KEYS: [&str; 10] = [
    "kind",
    "source",
    "outcome",
    "exit_code",
    "route",
    "code",
    "role",
    "reason",
    "note",
    "message",
];

pub(super) async fn list(user: ConsoleUser, query: Query) -> PageResult {
    let given = |name| -> Result<_, Error> {
        let value = query.value::<String>(name)?.unwrap_or_default();
        let value = value.trim();
        Ok((!value.is_empty()).then(|| value.to_owned()))
    };
    let after = query.value("before")?.unwrap_or(i64::MAX);
    let filter = AuditFilter {
        after,
        limit: PAGE_SIZE,
        tenant: given("tenant")?,
        event: given("event")?,
    };
    let content = move |app: &App, _: &ConsoleUser| {
        let store = app.service.store();
        let entries = store.audit_backwards(&filter)?;
        let rows: Vec<_> = entries.iter().map(row).collect();
        let encoded = |value: &Option<String>| {
            utf8_percent_encode(value.as_deref().unwrap_or_default(), NON_ALPHANUMERIC).to_string()
        };
        Ok(html! {
            h1 { "Audit log" }
            form.filter {
                input name="tenant" placeholder="Tenant" aria-label="Tenant" value=[&filter.tenant];
                input name="event" placeholder="Event, such as run_started" aria-label="Event" value=[&filter.event];
                button { "Filter" }
            }
            (show::table(&["#", "When", "Event", "Tenant", "Details"], &rows, "No entry matches."))
            @if let Some(last) = entries.get(PAGE_SIZE as usize - 1) {
                p { a href={ "?before=" (last.seq) "&tenant=" (encoded(&filter.tenant)) "&event=" (encoded(&filter.event)) } { "Older entries" } }
            }
            p.quiet { "To check later that nothing up to here was changed or cut, keep this somewhere else:" br;
                code { "shutfast audit verify --head " (store.audit_head()?) } }
        })
    };
    user.page(&AUDIT, content).await
}

fn row(entry: &AuditEntry) -> Markup {
    let summary = summarize(entry);
    html! {
        td.number { (entry.seq) }
        td { (show::time(entry.time)) }
        td { code { (text(&entry.event)) } }
        td { (show::optional(entry.tenant.as_deref())) }
        td.wide { details {
            summary { @if summary.is_empty() { span.quiet { "Show" } } @else { (text(&summary)) } }
            pre.output { (text(&format!("{:#}", serde_json::json!(entry)))) }
        } }
    }
}

fn summarize(entry: &AuditEntry) -> String {
    let mut facts = Vec::new();
    for key in SUMMARY_KEYS {
        let value = match entry.details.get(key) {
            None | Some(Value::Null) => continue,
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        };
        facts.push(format!("{}: {value}", key.replace('_', " ")));
    }
    facts.join(", ")
}
