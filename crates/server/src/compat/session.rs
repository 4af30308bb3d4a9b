//! Finding and making the lasting sandbox behind a protocol's session.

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

use super::Protocol;
use crate::App;
use crate::error::{Answer, ApiError, internal};
use crate::files::Files;

/// Of a file that is answered inside JSON.
pub(super) const MAX_READ: Size = Size(16 << 20);
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// Who is asking, and in which protocol.
#[derive(Clone)]
pub(super) struct Caller {
    pub app: Arc<App>,
    pub who: Token,
    pub protocol: Protocol,
}

pub(super) struct Session {
    pub files: Files,
    pub info: SandboxInfo,
    pub label: Label,
}

impl FromRequestParts<Arc<App>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> Answer<Self> {
        let found = request
            .extensions
            .get()
            .cloned()
            .zip(Protocol::of(request.uri.path()));
        found
            .map(|(who, protocol)| Self {
                app: app.clone(),
                who,
                protocol,
            })
            .ok_or_else(|| internal().into())
    }
}

impl Caller {
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Service, &Token) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let who = self.who.clone();
        self.app
            .blocking(move |app| question(&app.service, &who))
            .await
    }

    /// A sandbox that another protocol made is not this one's to use.
    fn adopt(&self, mut info: SandboxInfo) -> Option<Session> {
        let label = info
            .label
            .take()
            .filter(|label| label.protocol == self.protocol.name())?;
        let files = Files {
            app: self.app.clone(),
            who: self.who.clone(),
            sandbox: info.id.clone(),
        };
        Some(Session { files, info, label })
    }

    /// The session of this name, made now if there is none.
    pub async fn open(
        &self,
        name: String,
        details: Value,
        asked: NewSandbox,
    ) -> Result<Session, Error> {
        let label = Label {
            protocol: self.protocol.name().into(),
            name,
            details,
        };
        self.adopt(
            self.ask(|service, who| service.open_session(who, label, asked))
                .await?,
        )
        .ok_or_else(internal)
    }

    pub async fn named(&self, name: String) -> Result<Option<Session>, Error> {
        let protocol = self.protocol.name();
        let found = self
            .ask(move |service, who| Ok(service.session(who, protocol, &name)))
            .await?;
        Ok(found.and_then(|info| self.adopt(info)))
    }

    pub async fn with_id(&self, id: String) -> Result<Session, Error> {
        self.adopt(
            self.ask(move |service, who| service.sandbox(who, &id))
                .await?,
        )
        .ok_or_else(|| {
            Error::new(
                Code::NotFound,
                "there is no such sandbox",
                "use the routes that made it",
            )
        })
    }

    /// Oldest first.
    pub async fn sessions(&self) -> Result<Vec<Session>, Error> {
        let all = self.ask(|service, who| Ok(service.sandboxes(who))).await?;
        Ok(all
            .into_iter()
            .filter_map(|info| self.adopt(info))
            .collect())
    }
}

impl Session {
    /// Asks the service about this sandbox.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Service, &Token, &str) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.files
            .blocking(|files| question(&files.app.service, &files.who, &files.sandbox))
            .await
    }

    pub async fn prolong(
        &mut self,
        more: Option<HumanDuration>,
        idle: Option<HumanDuration>,
    ) -> Result<(), Error> {
        self.info = self
            .ask(move |service, who, id| service.prolong(who, id, more, idle))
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
        Ok(self
            .files
            .entry(FileOp::Write { path, mode }, content.into())
            .await?
            .size)
    }
}

/// These protocols say "no limit" with zero or with nothing, and then the operator's holds.
pub(super) fn seconds(given: Option<f64>) -> Option<HumanDuration> {
    let given = given.filter(|seconds| *seconds > 0.0)?;
    Some(HumanDuration(Duration::from_secs_f64(
        given.clamp(0.001, LONGEST.as_secs_f64()),
    )))
}
