//! A sandbox that was made through E2B's protocol, and finding the one that a request is for.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error};

use super::credentials::AddressedSandbox;
use super::errors::{E2bError, E2bResult};
use super::ids::{e2b_id, own_id};
use super::start_command::StartCommand;
use crate::app::App;
use crate::compat::session::{CompatCaller, CompatSession};
use crate::error::internal_error;
use crate::extract::PathId;

/// The user that E2B's clients expect, and its home.
pub(super) const DEFAULT_USER: &str = "user";
pub(super) const DEFAULT_HOME: &str = "/home/user";

/// What the protocol remembers of a sandbox, in its label.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct E2bDetails {
    /// The id of its template.
    pub template: String,
    /// The name by which its creator asked for that template.
    pub alias: String,
    pub metadata: BTreeMap<String, String>,
    /// The variables of every command and cell: its template's, and over them its creator's.
    pub env: BTreeMap<String, String>,
    /// Where commands start, if its template says.
    pub cwd: Option<String>,
    /// Whom commands run as, if its template says.
    pub user: Option<String>,
    /// What is run when it is created, if its template says.
    pub start: Option<StartCommand>,
    /// The id of the token for which a request to its ports acts if it has no traffic token. Without this, every
    /// request needs one.
    pub public_for: Option<String>,
    /// The service reads this, and makes that user's home the workspace.
    pub account: AccountName,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AccountName(String);

impl Default for AccountName {
    fn default() -> Self {
        Self(DEFAULT_USER.into())
    }
}

/// As an extractor, the running sandbox that a request to envd or the interpreter is for.
pub(super) struct E2bSandbox {
    /// The id that E2B's clients know. `session` has our own.
    pub id: String,
    pub session: CompatSession,
    pub details: E2bDetails,
}

/// The sandbox whose id is in the path of a request to the API. It may be paused.
pub(super) struct SandboxInPath(pub E2bSandbox);

impl E2bSandbox {
    pub fn of(mut session: CompatSession) -> Result<Self, Error> {
        let stored = session.label.details.take();
        let details: E2bDetails = serde_json::from_value(stored).map_err(|error| {
            let message = format!("the sandbox's record cannot be read: {error}");
            Error::new(Code::Internal, message, "create another sandbox")
        })?;
        let is_public = details.public_for.is_some();
        Ok(Self {
            id: e2b_id(&session.files.app, &session.info.id, is_public)?,
            session,
            details,
        })
    }

    pub fn is_paused(&self) -> bool {
        self.session.info.processes_kept.is_some()
    }

    /// A sandbox that is stopped counts as running, since its next use starts it.
    pub fn state(&self) -> &'static str {
        if self.is_paused() {
            "paused"
        } else {
            "running"
        }
    }

    /// Resumes the sandbox if it is paused and its creator asked for that.
    async fn wake(mut self) -> E2bResult<Self> {
        if !self.is_paused() {
            return Ok(self);
        }
        if !self.session.info.resume_on_use {
            return Err(E2bError::not_running(
                "it is paused, so connect to it to resume it",
            ));
        }
        self.session.info = self
            .session
            .with_service(|service, who, id| {
                service.sandboxes().wake(who, id)?;
                service.sandboxes().info(who, id)
            })
            .await?;
        Ok(self)
    }
}

impl FromRequestParts<Arc<App>> for E2bSandbox {
    type Rejection = E2bError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> E2bResult<Self> {
        let caller = CompatCaller::from_request_parts(request, app).await?;
        // The guard has put it there, from the request's token.
        let addressed = request.extensions.get::<AddressedSandbox>();
        let AddressedSandbox(id) = addressed.cloned().ok_or_else(internal_error)?;
        match caller.find_by_id(id).await {
            Ok(session) => Self::of(session)?.wake().await,
            Err(error) if error.code == Code::NotFound => Err(E2bError::not_running(
                "it was killed or reached its timeout, so create another",
            )),
            Err(error) => Err(error.into()),
        }
    }
}

impl FromRequestParts<Arc<App>> for SandboxInPath {
    type Rejection = E2bError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> E2bResult<Self> {
        let caller = CompatCaller::from_request_parts(request, app).await?;
        let PathId(id) = PathId::from_request_parts(request, app).await?;
        // No sandbox has an empty id, so an unknown one gets the same answer as another tenant's.
        let id = own_id(&id).unwrap_or_default();
        Ok(Self(E2bSandbox::of(caller.find_by_id(id).await?)?))
    }
}
