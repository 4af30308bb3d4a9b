//! Checks a request that names a shell.

use shutfast_api::{Error, Language};
use shutfast_backends::{ProgramSource, capabilities_for};
use shutfast_policy::{GateSettings, Policy};
use shutfast_runtime::ShellRun;

use crate::interpreter_table::check_short_name;
use crate::request::RunRequest;
use crate::sandbox::Sandbox;

pub(crate) struct ShellRequest {
    name: String,
    is_background: bool,
    keeps_env: bool,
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
        check_short_name("a shell's", name)?;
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
            keeps_env: request.keep_env != Some(false),
            gates,
        }))
    }

    pub fn plan(&self, sandbox: &Sandbox) -> Result<ShellRun, Error> {
        let states = sandbox.shells.states.clone();
        let mut run = ShellRun::new(states, &self.name, !self.is_background, &self.gates)?;
        run.keeps_env = self.keeps_env;
        Ok(run)
    }
}
