//! The person who is signed in to the console.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use maud::{Markup, html};
use shutfast_api::{Code, Error};
use shutfast_policy::{ApprovalStatus, Role};
use shutfast_service::Oversight;
use shutfast_store::{Approval, Token, digest};

use super::form::read_form;
use super::page::ErrorPage;
use super::show;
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
    pub fn oversight(&self) -> Oversight<'_> {
        self.app.service.oversight(&self.who)
    }

    /// Whether they may cancel the runs that they see, and stop or delete the sandboxes.
    pub fn may_act(&self) -> bool {
        self.who.has_role(Role::Run)
    }

    /// Without their requests. `None` if the user may not see approvals. This blocks.
    pub fn pending_approvals(&self) -> Result<Option<Vec<Approval>>, Error> {
        if !self.who.may_read(Role::Approve) {
            return Ok(None);
        }
        let approvals = self.app.service.approvals();
        let pending = approvals.list_without_requests(&self.who, Some(ApprovalStatus::Pending))?;
        Ok(Some(pending))
    }

    /// A token's id, with its role and its tenant as far as this user may know them. This blocks.
    pub fn name_token(&self, id: &str) -> Result<Markup, Error> {
        let token = self.app.service.store().token(id)?;
        Ok(html! {
            @if id == self.who.id { "you " } @else if let Some(token) = token {
                @if self.who.oversees().is_none_or(|own| own == token.tenant) { (show::text(&token.tenant)) " · " }
                (token.role) " "
            }
            (show::short_id(id))
        })
    }

    /// As [`Self::require`], for a page that changes nothing.
    pub fn require_reading(&self, role: Role) -> Result<(), Error> {
        if self.who.may_read(role) {
            return Ok(());
        }
        self.require(role)
    }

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
