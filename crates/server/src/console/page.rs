//! The bare document, and the pages that need no signed-in user.

use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};
use shutfast_api::{Code, Error};

use super::show::prose;
use crate::error::ApiError;

pub(super) type PageResult<T = Html<String>> = Result<T, ErrorPage>;

const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E\
                    %3Crect x='2' y='2' width='12' height='12' rx='3' fill='none' stroke='%232459c9' stroke-width='3'/%3E%3C/svg%3E";

/// An error as a page, with the status and headers that the API would give it.
pub(super) struct ErrorPage(Error);

impl From<Error> for ErrorPage {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        let Error {
            code,
            message,
            remedy,
            ..
        } = &self.0;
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

/// Gives one of shutfast's own messages a capital letter and a full stop.
pub(super) fn sentence(words: &str) -> Markup {
    let mut letters = words.chars();
    let capital = match letters.next() {
        Some(first) => first.to_uppercase().to_string(),
        None => String::new(),
    };
    prose(&format!("{capital}{}.", letters.as_str()))
}

pub(super) fn document(title: &str, body: &Markup) -> Html<String> {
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

pub(super) fn sign_in_page(problem: Option<&str>) -> Html<String> {
    let body = html! { main.narrow {
        h1.brand { "shutfast" }
        @if let Some(problem) = problem { p.notice.bad role="alert" { (sentence(problem)) } }
        form.card.stack method="post" action="/console/sign-in" {
            label for="token" { "Token" }
            input #token name="token" type="password" autocomplete="current-password" placeholder="sf_…" required autofocus;
            button.primary { "Sign in" }
        }
        p.quiet { "The operator makes one with" br; code { "shutfast token create --tenant NAME --role ROLE" } }
    } };
    document("Sign in", &body)
}
