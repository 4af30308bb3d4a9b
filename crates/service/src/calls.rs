//! A tenant's file and process calls.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::de::DeserializeOwned;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_backends::{capabilities_for, disk_ceiling};
use shutfast_policy::Verdict;
use shutfast_protocol::{Decoder, FileOp, MAX_EVENT_BYTES};
use shutfast_runtime::call::{Sink, Source, perform};
use shutfast_runtime::instance::Instance;
use shutfast_runtime::job::lost;
use shutfast_store::Token;

use crate::{Service, not_found};

const MAX_PATH_BYTES: usize = 4096;
const MAX_ANSWER_BYTES: usize = 16 << 20;

impl Service {
    pub fn call(
        &self,
        who: &Token,
        sandbox: &str,
        call: FileOp,
        source: Source,
        sink: Sink,
    ) -> Result<(), Error> {
        let lasting = self.find(who, sandbox)?;
        let (_, policy) = lasting.policy(&self.settings())?;
        // These are how a tenant at its quota finds and ends what is using it.
        let is_brief = matches!(call, FileOp::Processes | FileOp::Kill { .. });
        let is_gated_host =
            !capabilities_for(&policy).confines && policy.gate.default != Some(Verdict::Allow);
        if is_gated_host && !is_brief {
            let message = "on the `host` back end a file call has the server's rights, and no one can approve it";
            return Err(Error::new(
                Code::Denied,
                message,
                "use a run, or have the operator set gate.default = \"allow\"",
            ));
        }
        let _permit = if is_brief {
            None
        } else {
            Some(self.begin_work(who)?)
        };
        let _in_use = lasting.mark_in_use();
        perform(&self.ready(&lasting, who, &policy)?, call, source, sink).map_err(|refusal| {
            let was_removed = refusal.code == Code::SandboxLost && lasting.state.lock().removed;
            if was_removed {
                not_found("sandbox")
            } else {
                refusal
            }
        })
    }

    /// For a call that answers with descriptions.
    pub fn ask<T: DeserializeOwned>(
        &self,
        who: &Token,
        sandbox: &str,
        call: FileOp,
        source: Source,
    ) -> Result<Vec<T>, Error> {
        let (mut frames, mut answers, mut bytes) = (Decoder::new(MAX_EVENT_BYTES), Vec::new(), 0);
        self.call(who, sandbox, call, source, &mut |chunk| {
            bytes += chunk.len();
            if bytes > MAX_ANSWER_BYTES {
                return Err(Error::new(
                    Code::TooLarge,
                    "the folder has too many names to list",
                    "search it with a run",
                ));
            }
            frames.push(&chunk);
            while let Some(answer) = frames
                .next_frame()
                .map_err(|error| lost(&error.to_string()))?
            {
                answers.push(answer);
            }
            Ok(())
        })?;
        Ok(answers)
    }
}

pub fn check_path(path: Vec<u8>) -> Result<OsString, Error> {
    if path.is_empty() || path.contains(&0) || path.len() > MAX_PATH_BYTES {
        let remedy = format!("give 1 to {MAX_PATH_BYTES} bytes, with no NUL");
        return Err(Error::invalid(
            format!("{} is not a path", quoted(&String::from_utf8_lossy(&path))),
            remedy,
        ));
    }
    Ok(OsString::from_vec(path))
}

pub fn parse_mode(text: &str) -> Result<u32, Error> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8)
        .into_iter()
        .find(|mode| *mode <= 0o777);
    mode.ok_or_else(|| {
        Error::invalid(
            format!("{} is not a file's mode", quoted(text)),
            "give up to 777 in octal, such as 644",
        )
    })
}

pub(crate) fn check_room_to_run(sandbox: &Instance) -> Result<(), Error> {
    if sandbox
        .disk_used()
        .is_some_and(|used| used >= disk_ceiling(sandbox.disk_limit.0))
    {
        let message = format!(
            "nothing ran: the workspace is far over its disk limit of {}, or has folders nested over 128 deep",
            sandbox.disk_limit
        );
        return Err(Error::new(
            Code::Conflict,
            message,
            "delete files through the file routes",
        ));
    }
    Ok(())
}
