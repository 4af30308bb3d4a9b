//! The audit log, newest first.

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use shutfast_store::{AuditEntry, AuditFilter};

use super::page::Shown;
use super::session::Visitor;
use super::show::{self, text};
use crate::App;
use crate::query::Query;

const PAGE: u32 = 100;
/// What says most about an entry at a glance.
const GIST: [&str; 10] = [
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

pub(super) async fn list(visitor: Visitor, query: Query) -> Shown {
    let given = |name| {
        query.value::<String>(name).map(|value| {
            value
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        })
    };
    let after = query.value("before")?.unwrap_or(i64::MAX);
    let filter = AuditFilter {
        after,
        most: PAGE,
        tenant: given("tenant")?,
        event: given("event")?,
    };
    let content = move |app: &App, _: &Visitor| {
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
            @if let Some(last) = entries.get(PAGE as usize - 1) {
                p { a href={ "?before=" (last.seq) "&tenant=" (encoded(&filter.tenant)) "&event=" (encoded(&filter.event)) } { "Older entries" } }
            }
            p.quiet { "To check later that nothing up to here was changed or cut, keep this somewhere else:" br;
                code { "shutfast audit verify --head " (store.audit_head()?) } }
        })
    };
    visitor.page("Audit log", content).await
}

fn row(entry: &AuditEntry) -> Markup {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let gist = GIST.iter().filter_map(|key| {
        Some((
            key,
            entry.details.get(key).filter(|value| !value.is_null())?,
        ))
    });
    let gist = gist
        .map(|(key, value)| format!("{}: {}", key.replace('_', " "), plain(value)))
        .collect::<Vec<_>>()
        .join(", ");
    html! {
        td.number { (entry.seq) }
        td { (show::time(entry.time)) }
        td { code { (text(&entry.event)) } }
        td { (show::optional(entry.tenant.as_deref())) }
        td.wide { details {
            summary { @if gist.is_empty() { span.quiet { "Show" } } @else { (text(&gist)) } }
            pre.output { (text(&format!("{:#}", serde_json::json!(entry)))) }
        } }
    }
}
