//! Persistent sandboxes.

use std::collections::BTreeSet;

use maud::html;
use shutfast_store::Token;

use super::layout::SANDBOXES;
use super::page::PageResult;
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;

pub(super) async fn list(user: ConsoleUser) -> PageResult {
    let content = |app: &App, user: &ConsoleUser| {
        let tenants: BTreeSet<String> = match user.who.oversees() {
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
            // An admin may see every tenant, but the service looks only within the token's tenant.
            let as_the_tenant = Token {
                tenant,
                ..user.who.clone()
            };
            rows.extend(app.service.sandboxes().list(&as_the_tenant).iter().map(|sandbox| {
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
            html! { h1 { "Sandboxes" } (show::table(&columns, &rows, "There is no persistent sandbox.")) },
        )
    };
    user.page(&SANDBOXES, content).await
}
