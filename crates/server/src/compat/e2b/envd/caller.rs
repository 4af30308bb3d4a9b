//! The user that a request names, and what its paths mean.
//!
//! A sandbox has one user. Whichever name is asked for, the work is done as that user, with its rights.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use base64::prelude::{BASE64_STANDARD, Engine};
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Code, Error};
use shutfast_service::check_path;

use crate::app::App;
use crate::compat::e2b::credentials::header_text;
use crate::compat::e2b::errors::{E2bError, E2bResult};
use crate::compat::e2b::paths::is_rpc;
use crate::compat::e2b::sandbox::{DEFAULT_HOME, DEFAULT_USER, E2bSandbox};
use crate::files::SandboxFiles;
use crate::query::Query;

const ROOT: &str = "root";
const ROOTS_HOME: &str = "/root";

pub(super) struct EnvdCaller {
    pub sandbox: E2bSandbox,
    /// Where relative paths start.
    pub home: &'static str,
    /// It asked for root, in a sandbox whose user is not root.
    pub lacks_root: bool,
}

/// An absolute path, as clients know it.
#[derive(Clone)]
pub(crate) struct ClientPath(pub PathBuf);

impl FromRequestParts<Arc<App>> for EnvdCaller {
    type Rejection = E2bError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> E2bResult<Self> {
        let sandbox = E2bSandbox::from_request_parts(request, app).await?;
        let named = if is_rpc(request.uri.path()) {
            basic_user(&request.headers)
        } else {
            Query::of(&request.uri).value("username")?
        };
        let usual = sandbox.details.user.as_deref().unwrap_or(DEFAULT_USER);
        let user = named
            .as_deref()
            .filter(|name| !name.is_empty())
            .unwrap_or(usual);
        if ![DEFAULT_USER, ROOT, usual].contains(&user) {
            let message = format!("invalid username: the sandbox has no user {}", quoted(user));
            return Err(Error::new(Code::Unauthorized, message, "name none, or `user`").into());
        }
        let info = &sandbox.session.info;
        let backend = info.enforcement.as_ref().map(|report| report.backend);
        let runs_as_root =
            info.image.is_some() && backend.is_none_or(|name| name == BackendName::Native);
        Ok(Self {
            home: if user == ROOT && runs_as_root {
                ROOTS_HOME
            } else {
                DEFAULT_HOME
            },
            lacks_root: user == ROOT && !runs_as_root,
            sandbox,
        })
    }
}

impl EnvdCaller {
    pub fn files(&self) -> &SandboxFiles {
        &self.sandbox.session.files
    }

    /// An empty path is the template's working folder, or else the home.
    pub fn resolve<'a>(&'a self, mut given: &'a str) -> Result<ClientPath, Error> {
        if given.is_empty() {
            given = self.sandbox.details.cwd.as_deref().unwrap_or(self.home);
        }
        check_path(given.into())?;
        Ok(ClientPath::beneath(self.home, given))
    }
}

impl ClientPath {
    /// As in envd, a `..` in a relative path is taken by its text, and one in an absolute path by the kernel.
    pub fn beneath(home: &str, given: &str) -> Self {
        let given = Path::new(given);
        if given.is_absolute() {
            return Self(given.components().collect());
        }
        let mut path = PathBuf::from(home);
        for part in given.strip_prefix("~").unwrap_or(given).components() {
            match part {
                Component::ParentDir => drop(path.pop()),
                Component::Normal(name) => path.push(name),
                _ => {}
            }
        }
        Self(path)
    }

    /// The path for the sandbox. The home is its workspace, even on a back end that cannot give it that name.
    pub fn inside(&self) -> OsString {
        match self.0.strip_prefix(DEFAULT_HOME) {
            Ok(rest) if rest == Path::new("") => ".".into(),
            Ok(rest) => rest.into(),
            Err(_) => self.0.clone().into(),
        }
    }

    /// As a run's `cwd`. A run that names no folder starts in the workspace, with no check of it first.
    pub fn as_cwd(&self) -> Option<String> {
        let folder = self.inside();
        (folder != ".").then(|| folder.to_string_lossy().into_owned())
    }

    pub fn join(&self, relative: impl AsRef<Path>) -> Self {
        Self(self.0.join(relative))
    }

    /// Where a link at this path leads, in one step.
    pub fn follow(&self, target: &str) -> Self {
        let folder = self.0.parent().unwrap_or(&self.0);
        Self::beneath(
            &folder.to_string_lossy(),
            &Path::new(".").join(target).to_string_lossy(),
        )
    }
}

/// Clients name a user in `Authorization: Basic`, with no password.
fn basic_user(headers: &HeaderMap) -> Option<String> {
    let encoded = header_text(headers, "authorization")?.strip_prefix("Basic ")?;
    let decoded = BASE64_STANDARD.decode(encoded).ok()?;
    let text = String::from_utf8_lossy(&decoded);
    text.split(':').next().map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_taken_from_the_home_which_is_the_workspace() {
        for (given, shown, inside) in [
            ("a/./b/", "/home/user/a/b", "a/b"),
            ("~", "/home/user", "."),
            ("~/a", "/home/user/a", "a"),
            ("~a", "/home/user/~a", "~a"),
            ("../../../tmp/a", "/tmp/a", "/tmp/a"),
            ("//home/user/", "/home/user", "."),
            ("/home/username", "/home/username", "/home/username"),
        ] {
            let path = ClientPath::beneath(DEFAULT_HOME, given);
            assert_eq!(
                (path.0.to_str(), path.inside().to_str()),
                (Some(shown), Some(inside))
            );
        }
    }
}
