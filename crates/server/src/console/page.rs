//! What every page has around it.

use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};
use shutfast_policy::{ApprovalStatus, Code, Isolation, Refusal, Role};

use super::session::Visitor;
use super::show::{prose, text};
use crate::App;
use crate::error::ApiError;

pub(super) type Shown<T = Html<String>> = Result<T, Failure>;

const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E\
                    %3Crect x='2' y='2' width='12' height='12' rx='3' fill='none' stroke='%232459c9' stroke-width='3'/%3E%3C/svg%3E";

/// Each with its address and the role that it needs.
const SECTIONS: [(&str, &str, Option<Role>); 5] = [
    ("Approvals", "/console/approvals", Some(Role::Approve)),
    ("Runs", "/console/runs", Some(Role::Run)),
    ("Sandboxes", "/console/sandboxes", Some(Role::Run)),
    ("Audit log", "/console/audit", Some(Role::Admin)),
    ("Confinement", "/console/confinement", None),
];

/// A refusal as a page.
pub(super) struct Failure(Refusal);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Refusal { code, message, remedy } = &self.0;
        let page = if *code == Code::Unauthorized {
            sign_in_page(Some(message))
        } else {
            let body = html! { main.narrow { h1 { "That did not work" }
            p.notice.bad role="alert" { (sentence(message)) } p { (sentence(remedy)) }
            p { a href="/console" { "Back to the console" } } } };
            document("Error", &body)
        };
        let (mut parts, _) = ApiError::from(self.0).into_response().into_parts();
        parts.headers.remove(axum::http::header::CONTENT_TYPE);
        (parts, page).into_response()
    }
}

pub(super) fn sentence(words: &str) -> Markup {
    let mut letters = words.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    prose(&first.chain(letters).chain(['.']).collect::<String>())
}

fn document(title: &str, body: &Markup) -> Html<String> {
    let page = html! { (DOCTYPE) html lang="en" {
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { (title) " · shutfast" }
            link rel="icon" href=(ICON);
            link rel="stylesheet" href="/console/style.css";
            script src="/console/live.js" defer {}
        }
        body { (body) }
    } };
    Html(page.into_string())
}

pub(super) fn sign_in_page(complaint: Option<&str>) -> Html<String> {
    let body = html! { main.narrow {
        h1.brand { "shutfast" }
        @if let Some(complaint) = complaint { p.notice.bad role="alert" { (sentence(complaint)) } }
        form.card.stack method="post" action="/console/sign-in" {
            label for="token" { "Token" }
            input #token name="token" type="password" autocomplete="current-password" placeholder="sf_…" required autofocus;
            button.primary { "Sign in" }
        }
        p.quiet { "The operator makes one with" br; code { "shutfast token create --tenant NAME --role approve" } }
    } };
    document("Sign in", &body)
}

impl Visitor {
    /// `content` is made on a thread that may block.
    pub async fn page(
        self,
        section: &'static str,
        content: impl FnOnce(&App, &Self) -> Result<Markup, Refusal> + Send + 'static,
    ) -> Shown {
        let needed =
            SECTIONS.iter().find(|(name, ..)| *name == section).map_or(Some(Role::Admin), |(.., role)| *role);
        needed.map(|role| self.require(role)).transpose()?;
        let render = move |app: &App, visitor: Self| {
            let content = content(app, &visitor)?;
            Ok(document(
                section,
                &html! { (visitor.header(section)?) main { (visitor.warning()) (content) } },
            ))
        };
        Ok(self.app.clone().blocking(move |app| render(app, self)).await?)
    }

    fn header(&self, current: &str) -> Result<Markup, Refusal> {
        let may_approve = self.who.has_role(Role::Approve);
        let pending = may_approve
            .then(|| self.app.service.approvals_in_brief(&self.who, Some(ApprovalStatus::Pending)));
        let waiting = pending.transpose()?.map_or(0, |pending| pending.len());
        let sections = SECTIONS.iter().filter(|(.., role)| role.is_none_or(|role| self.who.has_role(role)));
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
