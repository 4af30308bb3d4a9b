//! A tenant's file and process calls.

use serde::de::DeserializeOwned;
use shutfast_api::{Code, Error};
use shutfast_backends::{ProgramSource, capabilities_for, disk_ceiling};
use shutfast_policy::{Policy, Verdict};
use shutfast_protocol::{Decoder, FileOp, MAX_GUEST_MESSAGE_BYTES};
use shutfast_runtime::call::{Sink, Source, perform};
use shutfast_runtime::{Instance, Watch, WatchTarget, explain_file_error, lost, paths_of};
use shutfast_store::Token;

use crate::errors::not_found;
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

const MAX_ANSWER_BYTES: usize = 16 << 20;

impl Sandboxes {
    /// Does a file or process operation in a persistent sandbox.
    pub fn call(
        &self,
        who: &Token,
        id: &str,
        call: FileOp,
        source: Source,
        sink: Sink,
    ) -> Result<(), Error> {
        let sandbox = self.find(who, id)?;
        // These take no quota, since they are how a tenant at its quota finds and ends what is using it.
        let _permit = if is_about_processes(&call) {
            None
        } else {
            Some(self.quotas.begin_file_call(who)?)
        };
        self.call_admitted(who, &sandbox, call, source, sink)
    }

    /// The same, for a caller that has counted it against the tenant's quota.
    pub(crate) fn call_admitted(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        call: FileOp,
        source: Source,
        sink: Sink,
    ) -> Result<(), Error> {
        let (_, policy) = sandbox.policy(&self.settings.get())?;
        if !is_about_processes(&call) {
            check_file_calls_allowed(&policy)?;
        }
        let _in_use = sandbox.mark_in_use();
        let instance = self.ready(sandbox, who, &policy)?;
        let paths = paths_of(&call);
        perform(&instance, call, source, sink).map_err(|error| {
            let was_removed = error.code == Code::SandboxLost && sandbox.state.was_removed();
            if was_removed {
                not_found("sandbox")
            } else {
                explain_file_error(error, &paths, &instance, &policy)
            }
        })
    }

    /// Begins to watch a folder. A watch does not keep its sandbox from being idle.
    pub fn watch(&self, who: &Token, id: &str, target: WatchTarget) -> Result<Watch, Error> {
        let sandbox = self.find(who, id)?;
        let _permit = self.quotas.begin_file_call(who)?;
        let (_, policy) = sandbox.policy(&self.settings.get())?;
        check_file_calls_allowed(&policy)?;
        if capabilities_for(&policy).programs == ProgramSource::Server {
            let message = "the `remote` back end cannot watch files";
            return Err(Error::invalid(message, "list the folder from time to time"));
        }
        let _in_use = sandbox.mark_in_use();
        let instance = self.ready(&sandbox, who, &policy)?;
        Watch::begin(&instance, target)
    }

    /// Does an operation that answers with descriptions of files or processes, and decodes them.
    pub fn call_and_decode<T: DeserializeOwned>(
        &self,
        who: &Token,
        id: &str,
        call: FileOp,
        source: Source,
    ) -> Result<Vec<T>, Error> {
        let mut frames = Decoder::new(MAX_GUEST_MESSAGE_BYTES);
        let mut answers = Vec::new();
        let mut bytes = 0;
        self.call(who, id, call, source, &mut |chunk| {
            bytes += chunk.len();
            if bytes > MAX_ANSWER_BYTES {
                return Err(Error::new(
                    Code::TooLarge,
                    "the folder has too many names to list",
                    "search it with a run",
                ));
            }
            frames.push(&chunk);
            while let Some(answer) = frames.next_frame().map_err(lost)? {
                answers.push(answer);
            }
            Ok(())
        })?;
        Ok(answers)
    }
}

fn check_file_calls_allowed(policy: &Policy) -> Result<(), Error> {
    if capabilities_for(policy).confines || policy.gate.default == Some(Verdict::Allow) {
        return Ok(());
    }
    Err(Error::new(
        Code::Denied,
        "on the `host` back end a file call has the server's rights, and no one can approve it",
        "use a run, or have the operator set gate.default = \"allow\"",
    ))
}

fn is_about_processes(call: &FileOp) -> bool {
    matches!(
        call,
        FileOp::Processes | FileOp::Kill { .. } | FileOp::EndInterpreter(_)
    )
}

pub(crate) fn check_room_to_run(instance: &Instance) -> Result<(), Error> {
    if instance
        .disk_used()
        .is_some_and(|used| used >= disk_ceiling(instance.disk_limit.0))
    {
        let message = format!(
            "nothing ran: the workspace is far over its disk limit of {}, or has folders nested over 128 deep",
            instance.disk_limit
        );
        return Err(Error::new(
            Code::Conflict,
            message,
            "delete files through the file routes",
        ));
    }
    Ok(())
}
