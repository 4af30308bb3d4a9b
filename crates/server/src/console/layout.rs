//! The header and the warnings that a signed-in user sees around each page.

use maud::{Markup, html};
use shutfast_api::{Error, Isolation};
use shutfast_policy::Role;

use super::holds;
use super::page::{PageResult, document};
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;

/// An entry of the navigation bar.
pub(super) struct NavSection {
    title: &'static str,
    path: &'static str,
    /// The role that its pages need, if any.
    role: Option<Role>,
}

pub(super) const OVERVIEW: NavSection = NavSection {
    title: "Overview",
    path: "/console/overview",
    role: Some(Role::Run),
};
pub(super) const APPROVALS: NavSection = NavSection {
    title: "Approvals",
    path: "/console/approvals",
    role: Some(Role::Approve),
};
pub(super) const RUNS: NavSection = NavSection {
    title: "Runs",
    path: "/console/runs",
    role: Some(Role::Run),
};
pub(super) const SANDBOXES: NavSection = NavSection {
    title: "Sandboxes",
    path: "/console/sandboxes",
    role: Some(Role::Run),
};
pub(super) const AUDIT: NavSection = NavSection {
    title: "Audit log",
    path: "/console/audit",
    role: Some(Role::Audit),
};
pub(super) const CONFINEMENT: NavSection = NavSection {
    title: "Confinement",
    path: "/console/confinement",
    role: None,
};
const SECTIONS: [NavSection; 6] = [OVERVIEW, APPROVALS, RUNS, SANDBOXES, AUDIT, CONFINEMENT];

impl ConsoleUser {
    /// Checks the section's role, and renders `content` within the layout on a thread that may block.
    pub async fn page(
        self,
        section: &'static NavSection,
        content: impl FnOnce(&App, &Self) -> Result<Markup, Error> + Send + 'static,
    ) -> PageResult {
        if let Some(role) = section.role {
            self.require_reading(role)?;
        }
        let app = self.app.clone();
        let page = app.blocking(move |app| {
            let content = content(app, &self)?;
            let body =
                html! { (self.header(section)?) main {
                p #offline .notice.bad hidden { "The server is not answering, so this page may be out of date." }
                (self.isolation_warnings()) (content)
            } };
            Ok(document(section.title, &body))
        });
        Ok(page.await?)
    }

    fn header(&self, current: &NavSection) -> Result<Markup, Error> {
        let waiting = self.pending_approvals()?.map_or(0, |pending| pending.len());
        let sections = SECTIONS
            .iter()
            .filter(|section| section.role.is_none_or(|role| self.who.may_read(role)));
        Ok(html! { header {
            a.brand href="/console" { "shutfast" }
            nav { @for section in sections {
                a href=(section.path) aria-current=[(section.path == current.path).then_some("page")] {
                    (section.title)
                    @if section.path == APPROVALS.path { span #waiting .count hidden[waiting == 0] { (waiting) } }
                }
            } }
            form method="post" action="/console/sign-out" {
                span.quiet { (text(&self.who.tenant)) " · " (self.who.role) }
                input type="hidden" name="csrf" value=(self.csrf_secret);
                button { "Sign out" }
            }
        } })
    }

    fn isolation_warnings(&self) -> Markup {
        html! { @for (name, verified) in self.app.service.profiles().list(&self.who) {
            @let enforcement = &verified.enforcement;
            @if enforcement.isolation != Isolation::Full {
                p.notice.bad.isolation role="alert" {
                    strong { "Isolation is not full. " } "Under the profile " code { (text(&name)) } ", "
                    @if enforcement.isolation == Isolation::None {
                        "code runs on the host, with all of this server's rights. "
                    } @else {
                        "these guarantees are waived: "
                        (holds::waived(enforcement)) ". "
                    }
                    a href="/console/confinement" { "See what holds" }
                }
            }
        } }
    }
}
