//! The person who is signed in to the console.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use shutfast_api::{Code, Error};
use shutfast_policy::Role;
use shutfast_store::{Token, digest};

use super::form::read_form;
use super::page::ErrorPage;
use crate::app::App;
use crate::query::Query;

/// The guard puts this in a request that has a valid session. A page that extracts it needs one.
#[derive(Clone)]
pub(super) struct ConsoleUser {
    pub app: Arc<App>,
    pub who: Token,
    /// Each of the user's forms holds this, where another site cannot read it.
    pub csrf_secret: String,
    pub session_key: String,
}

impl<S: Sync> FromRequestParts<S> for ConsoleUser {
    type Rejection = ErrorPage;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, ErrorPage> {
        Ok(request.extensions.remove().ok_or_else(signed_out)?)
    }
}

impl ConsoleUser {
    pub fn require(&self, role: Role) -> Result<(), Error> {
        if self.who.has_role(role) {
            return Ok(());
        }
        Err(Error::new(
            Code::Denied,
            format!(
                "this page needs the role `{role}`, and your token has `{}`",
                self.who.role
            ),
            format!("sign in with a token made with --role {role}"),
        ))
    }

    /// Reads a form, and checks that it came from one of this session's pages.
    pub async fn read_own_form(&self, body: Body) -> Result<Query, Error> {
        let form = read_form(body).await?;
        // Digests are compared, so that the time taken tells nothing of the secret.
        if form.value::<String>("csrf")?.map(digest) != Some(digest(&self.csrf_secret)) {
            return Err(Error::new(
                Code::Denied,
                "that form is not from this session",
                "reload the page",
            ));
        }
        Ok(form)
    }
}

pub(super) fn signed_out() -> Error {
    Error::new(
        Code::Unauthorized,
        "you are not signed in",
        "sign in to go on",
    )
}
