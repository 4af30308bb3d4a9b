//! Checks a request that names a shell.

use shutfast_api::text::quoted;
use shutfast_api::{Error, Language};
use shutfast_backends::{ProgramSource, capabilities_for};
use shutfast_policy::{GateSettings, Policy};
use shutfast_runtime::ShellRun;

use crate::request::RunRequest;
use crate::sandbox::Sandbox;

const MAX_NAME_BYTES: usize = 64;

pub(crate) struct ShellRequest {
    name: String,
    is_background: bool,
    /// The profile's gate, and the request's own.
    gates: Vec<GateSettings>,
}

impl ShellRequest {
    /// `None` if the request names no shell.
    pub fn of(
        request: &RunRequest,
        policy: &Policy,
        is_persistent: bool,
    ) -> Result<Option<Self>, Error> {
        let Some(name) = &request.shell else {
            return Ok(None);
        };
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.bytes().all(is_allowed) {
            return Err(Error::invalid(
                format!("{} is not a shell's name", quoted(name)),
                format!("give 1 to {MAX_NAME_BYTES} letters, digits, `-` and `_`"),
            ));
        }
        let is_bash = request.language == Some(Language::Bash) && request.filename.is_none();
        let Some(code) = request.code.as_ref().filter(|_| is_bash && is_persistent) else {
            return Err(Error::invalid(
                "`shell` goes with `code` in the language `bash`, in a persistent sandbox and without `filename`",
                "send such code, or remove `shell`",
            ));
        };
        if code.contains('\0') {
            return Err(Error::invalid(
                "the code for a named shell has a NUL in it",
                "pass binary data as input or in a file",
            ));
        }
        if capabilities_for(policy).programs == ProgramSource::Server {
            return Err(Error::invalid(
                "nothing ran: the `remote` back end has no named shells",
                "remove `shell` and give `cwd` and `env` with each run, or use another profile",
            ));
        }
        let mut gates = vec![policy.gate.clone()];
        gates.extend(request.extra_gate.clone());
        Ok(Some(Self {
            name: name.clone(),
            is_background: request.background == Some(true),
            gates,
        }))
    }

    pub fn plan(&self, sandbox: &Sandbox) -> Result<ShellRun, Error> {
        let states = sandbox.shells.states.clone();
        ShellRun::new(states, &self.name, !self.is_background, &self.gates)
    }
}
