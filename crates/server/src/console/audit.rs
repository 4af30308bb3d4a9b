//! The audit log, newest first.

use maud::{Markup, html};
use shutfast_api::Error;
use shutfast_store::{AuditEntry, AuditSearch};

use super::audit_summary::{event_label, summary};
use super::filters::{self, PageAddress};
use super::layout::AUDIT;
use super::page::PageResult;
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;
use crate::query::Query;

const PAGE_SIZE: usize = 100;
const FILTERS: [&str; 5] = ["tenant", "event", "text", "since", "until"];
const COLUMNS: [&str; 5] = ["When", "Event", "Tenant", "By", "What happened"];

pub(super) async fn list(user: ConsoleUser, query: Query) -> PageResult {
    let event = query.trimmed("event")?;
    let search = AuditSearch {
        tenant: query.tenant()?,
        event: event.map(|name| name.to_lowercase().replace([' ', '-'], "_")),
        text: query.trimmed("text")?,
        since: query.filled("since")?,
        until: query.filled("until")?,
        before: query.filled("before")?,
    };
    let address = PageAddress::of("/console/audit", &query, &FILTERS)?;
    let content = move |app: &App, user: &ConsoleUser| {
        let store = app.service.store();
        let mut entries = store.search_audit(&search, PAGE_SIZE as u32 + 1)?;
        let next = (entries.len() > PAGE_SIZE).then(|| entries[PAGE_SIZE - 1].seq);
        entries.truncate(PAGE_SIZE);
        let rows = entries.iter().map(|entry| row(entry, user));
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        let events = store.audit_events()?;
        let events = events
            .iter()
            .map(|event| (event.clone(), event_label(event)));
        Ok(html! {
            .title { h1 { "Audit log" } (filters::time_shortcuts(&address)) }
            form.filter {
                (filters::tenant_choice(user, search.tenant.as_deref())?)
                (filters::choice("Event", "event", search.event.as_deref(), events))
                label { span { "Mentions" } input name="text" placeholder="An id or a host" value=[&search.text]; }
                (filters::time_fields(search.since, search.until))
                button.primary { "Filter" }
            }
            (show::table("audit", &COLUMNS, &rows, "No entry matches."))
            (filters::pager(&address, search.before.is_none(), next))
            p.quiet { "To check later that nothing up to here was changed or cut, keep this somewhere else:" br;
                code { "shutfast audit verify --head " (store.audit_head()?) } }
        })
    };
    user.page(&AUDIT, content).await
}

fn actor(entry: &AuditEntry, user: &ConsoleUser) -> Result<Markup, Error> {
    let name = match (&entry.token, entry.event.as_str()) {
        (Some(token), _) => return user.name_token(token),
        (None, "refused") => "no valid token",
        (None, "token_created" | "token_revoked" | "approval_approved" | "approval_denied") => {
            "command line"
        }
        (None, _) => "server",
    };
    Ok(html! { span.quiet { (name) } })
}

fn row(entry: &AuditEntry, user: &ConsoleUser) -> Result<Markup, Error> {
    Ok(html! {
        td.when { (show::time(entry.time)) }
        td.event { (text(&event_label(&entry.event))) }
        td { (show::optional(entry.tenant.as_deref())) }
        td.actor { (actor(entry, user)?) }
        td.wide { details {
            summary { (summary(entry)) }
            pre.entry { (text(&format!("{:#}", serde_json::json!(entry)))) }
        } }
    })
}
