//! Which of E2B's servers a path belongs to.

pub(super) const PROTOCOL_NAME: &str = "e2b";
pub(super) const BASE: &str = "/e2b";
pub(super) const ENVD_PORT: u16 = 49983;
pub(super) const INTERPRETER_PORT: u16 = 49999;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum E2bService {
    /// The API outside the sandboxes.
    Control,
    /// envd's Connect services.
    Rpc,
    Files,
    Contexts,
    /// The other routes of envd and the interpreter.
    OtherInSandbox,
}

impl E2bService {
    /// Takes a path as E2B has it, without our base.
    pub fn of_bare_path(path: &str) -> Option<Self> {
        Some(match path.split('/').nth(1)? {
            "sandboxes" | "snapshots" | "templates" | "default-templates" | "volumes"
            | "volumecontent" | "secrets" | "v2" | "v3" => Self::Control,
            "process.Process" | "filesystem.Filesystem" => Self::Rpc,
            "files" => Self::Files,
            "contexts" => Self::Contexts,
            "health" | "envs" | "metrics" | "execute" => Self::OtherInSandbox,
            _ => return None,
        })
    }

    pub fn of(path: &str) -> Option<Self> {
        Self::of_bare_path(path.strip_prefix(BASE)?).filter(|_| path[BASE.len()..].starts_with('/'))
    }
}

pub(crate) fn is_rpc(path: &str) -> bool {
    E2bService::of(path) == Some(E2bService::Rpc)
}
