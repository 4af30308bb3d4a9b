//! Finding and making the persistent sandbox behind a protocol's session.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use serde_json::Value;
use shutfast_api::{Code, Error, HumanDuration, Size};
use shutfast_runtime::FileOp;
use shutfast_service::{NewSandbox, SandboxInfo, Service};
use shutfast_store::{Label, Token};

use super::protocol::CompatProtocol;
use crate::app::App;
use crate::error::{ApiError, ApiResult, internal_error};
use crate::files::SandboxFiles;

/// The largest file that is answered inside JSON.
pub(super) const MAX_READ_SIZE: Size = Size(16 << 20);
const MAX_DURATION: Duration = Duration::from_secs(3650 * 86_400);

/// Who is asking, and in which protocol.
#[derive(Clone)]
pub(super) struct CompatCaller {
    pub app: Arc<App>,
    pub who: Token,
    /// The protocol's name.
    pub protocol: &'static str,
}

/// A persistent sandbox, with the label by which its protocol knows it.
pub(super) struct CompatSession {
    pub files: SandboxFiles,
    pub info: SandboxInfo,
    pub label: Label,
}

impl FromRequestParts<Arc<App>> for CompatCaller {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> ApiResult<Self> {
        // The guard has put both of these there.
        let who = request
            .extensions
            .get::<Token>()
            .ok_or_else(internal_error)?;
        let protocol = request
            .extensions
            .get::<&CompatProtocol>()
            .ok_or_else(internal_error)?;
        Ok(Self {
            app: app.clone(),
            who: who.clone(),
            protocol: protocol.name,
        })
    }
}

impl CompatCaller {
    /// Calls the service with the token, on a thread that may block.
    pub async fn with_service<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service, &Token) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let who = self.who.clone();
        self.app.blocking(move |app| work(&app.service, &who)).await
    }

    /// Returns `None` for a sandbox that was not made through this protocol.
    pub fn as_session(&self, mut info: SandboxInfo) -> Option<CompatSession> {
        let label = info
            .label
            .take()
            .filter(|label| label.protocol == self.protocol)?;
        let files = SandboxFiles {
            app: self.app.clone(),
            who: self.who.clone(),
            sandbox: info.id.clone(),
        };
        Some(CompatSession { files, info, label })
    }

    /// Finds the session with this name, or creates it with `details` and `settings`.
    pub async fn open(
        &self,
        name: String,
        details: Value,
        settings: NewSandbox,
    ) -> Result<CompatSession, Error> {
        let label = Label {
            protocol: self.protocol.into(),
            name,
            details,
        };
        let info = self
            .with_service(|service, who| service.sandboxes().open_session(who, label, settings))
            .await?;
        self.as_session(info).ok_or_else(internal_error)
    }

    pub async fn find_by_name(&self, name: String) -> Result<Option<CompatSession>, Error> {
        let protocol = self.protocol;
        let found = self
            .with_service(move |service, who| Ok(service.sandboxes().session(who, protocol, &name)))
            .await?;
        Ok(found.and_then(|info| self.as_session(info)))
    }

    pub async fn find_by_id(&self, id: String) -> Result<CompatSession, Error> {
        let info = self
            .with_service(move |service, who| service.sandboxes().info(who, &id))
            .await?;
        self.as_session(info).ok_or_else(|| {
            Error::new(
                Code::NotFound,
                "there is no such sandbox",
                "use the routes that made it",
            )
        })
    }

    /// Lists the tenant's sessions in this protocol, oldest first.
    pub async fn sessions(&self) -> Result<Vec<CompatSession>, Error> {
        let all = self
            .with_service(|service, who| Ok(service.sandboxes().list(who)))
            .await?;
        Ok(all
            .into_iter()
            .filter_map(|info| self.as_session(info))
            .collect())
    }
}

impl CompatSession {
    /// Calls the service with the token and this sandbox's id, on a thread that may block.
    pub async fn with_service<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service, &Token, &str) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.files
            .blocking(|files| work(&files.app.service, &files.who, &files.sandbox))
            .await
    }

    /// Ends the sandbox's processes, and keeps its files.
    pub async fn stop(&self) -> Result<(), Error> {
        self.with_service(|service, who, id| service.sandboxes().stop(who, id))
            .await
    }

    pub async fn delete(&self) -> Result<(), Error> {
        self.with_service(|service, who, id| service.sandboxes().delete(who, id))
            .await
    }

    /// Counts as a use of the sandbox. It can also extend its life, and set its idle timeout.
    pub async fn prolong(
        &mut self,
        extend_by: Option<HumanDuration>,
        idle: Option<HumanDuration>,
    ) -> Result<(), Error> {
        self.info = self
            .with_service(move |service, who, id| {
                service.sandboxes().prolong(who, id, extend_by, idle)
            })
            .await?;
        Ok(())
    }

    /// Returns the file's new size.
    pub async fn write(
        &self,
        path: OsString,
        mode: Option<u32>,
        content: Vec<u8>,
    ) -> Result<u64, Error> {
        let operation = FileOp::Write { path, mode };
        let status = self
            .files
            .call_for_status(operation, content.into())
            .await?;
        Ok(status.size)
    }
}

/// Converts seconds to a duration. These protocols say "no limit" with zero or with nothing. That gives
/// `None`, so the operator's limit holds.
pub(super) fn positive_seconds(given: Option<f64>) -> Option<HumanDuration> {
    let seconds = given.filter(|seconds| *seconds > 0.0)?;
    let seconds = seconds.clamp(0.001, MAX_DURATION.as_secs_f64());
    Some(HumanDuration(Duration::from_secs_f64(seconds)))
}
