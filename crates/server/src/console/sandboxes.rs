//! Lasting sandboxes.

use std::collections::BTreeSet;

use maud::html;
use shutfast_store::Token;

use super::page::Shown;
use super::session::Visitor;
use super::show::{self, text};
use crate::App;

pub(super) async fn list(visitor: Visitor) -> Shown {
    let content = |app: &App, visitor: &Visitor| {
        let tenants: BTreeSet<String> = match visitor.who.oversees() {
            Some(tenant) => [tenant.into()].into(),
            None => app
                .service
                .store()
                .tokens()?
                .into_iter()
                .map(|token| token.tenant)
                .collect(),
        };
        let mut rows = Vec::new();
        for tenant in tenants {
            let as_the_tenant = Token {
                tenant,
                ..visitor.who.clone()
            };
            rows.extend(app.service.sandboxes(&as_the_tenant).iter().map(|sandbox| {
                html! {
                    td { code { (sandbox.id) } }
                    td { (show::badge(if sandbox.enforcement.is_some() { "good" } else { "plain" }, sandbox.status)) }
                    td { (text(&as_the_tenant.tenant)) }
                    td { (text(&sandbox.profile)) }
                    td { @if let Some(enforcement) = &sandbox.enforcement { (show::isolation(enforcement)) } }
                    td { (show::time(sandbox.created_at)) }
                    td { (show::time(sandbox.expires_at)) }
                }
            }));
        }
        let columns = [
            "Sandbox", "Status", "Tenant", "Profile", "Held by", "Created", "Expires",
        ];
        Ok(
            html! { h1 { "Sandboxes" } (show::table(&columns, &rows, "There is no lasting sandbox.")) },
        )
    };
    visitor.page("Sandboxes", content).await
}
