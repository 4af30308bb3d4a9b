//! What a visitor who has signed in sees around each page.

use maud::{Markup, html};
use shutfast_api::{Error, Isolation};
use shutfast_policy::{ApprovalStatus, Role};

use super::page::{Shown, document};
use super::session::Visitor;
use super::show::text;
use crate::App;

/// Each with its address and the role that it needs.
const SECTIONS: [(&str, &str, Option<Role>); 5] = [
    ("Approvals", "/console/approvals", Some(Role::Approve)),
    ("Runs", "/console/runs", Some(Role::Run)),
    ("Sandboxes", "/console/sandboxes", Some(Role::Run)),
    ("Audit log", "/console/audit", Some(Role::Admin)),
    ("Confinement", "/console/confinement", None),
];

impl Visitor {
    /// `content` is made on a thread that may block.
    pub async fn page(
        self,
        section: &'static str,
        content: impl FnOnce(&App, &Self) -> Result<Markup, Error> + Send + 'static,
    ) -> Shown {
        let needed = SECTIONS
            .iter()
            .find(|(name, ..)| *name == section)
            .map_or(Some(Role::Admin), |(.., role)| *role);
        needed.map(|role| self.require(role)).transpose()?;
        let render = move |app: &App, visitor: Self| {
            let content = content(app, &visitor)?;
            Ok(document(
                section,
                &html! { (visitor.header(section)?) main { (visitor.warning()) (content) } },
            ))
        };
        Ok(self
            .app
            .clone()
            .blocking(move |app| render(app, self))
            .await?)
    }

    fn header(&self, current: &str) -> Result<Markup, Error> {
        let may_approve = self.who.has_role(Role::Approve);
        let pending = may_approve.then(|| {
            self.app
                .service
                .approvals_in_brief(&self.who, Some(ApprovalStatus::Pending))
        });
        let waiting = pending.transpose()?.map_or(0, |pending| pending.len());
        let sections = SECTIONS
            .iter()
            .filter(|(.., role)| role.is_none_or(|role| self.who.has_role(role)));
        Ok(html! { header {
            a.brand href="/console" { "shutfast" }
            nav { @for (name, address, role) in sections {
                a href=(address) aria-current=[(*name == current).then_some("page")] {
                    (name)
                    @if *role == Some(Role::Approve) { span #waiting .count hidden[waiting == 0] { (waiting) } }
                }
            } }
            form method="post" action="/console/sign-out" {
                span.quiet { (text(&self.who.tenant)) " · " (self.who.role) }
                input type="hidden" name="csrf" value=(self.form_secret);
                button { "Sign out" }
            }
        } })
    }

    fn warning(&self) -> Markup {
        html! { @for (name, proved) in self.app.service.profiles(&self.who) {
            @let enforcement = &proved.enforcement;
            @if enforcement.isolation != Isolation::Full {
                p.notice.bad.isolation role="alert" {
                    strong { "Isolation is not full. " } "Under the profile " code { (text(&name)) } ", "
                    @if enforcement.isolation == Isolation::None {
                        "code runs on the host, with all of this server's rights. "
                    } @else {
                        "these guarantees are waived: "
                        (enforcement.waived.iter().map(|waived| waived.name()).collect::<Vec<_>>().join(", ")) ". "
                    }
                    a href="/console/confinement" { "See what holds" }
                }
            }
        } }
    }
}
