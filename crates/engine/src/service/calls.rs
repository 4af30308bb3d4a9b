//! A tenant's file and process calls.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::de::DeserializeOwned;
use shutfast_backends::disk_ceiling;
use shutfast_guest::protocol::{Call, Decoder, MOST_EVENT_BYTES};
use shutfast_policy::text::quoted;
use shutfast_policy::{Backend, Code, Refusal, Verdict};
use shutfast_store::Token;

use super::{Service, not_found};
use crate::call::{Sink, Source, perform};
use crate::job::lost;
use crate::sandbox::Sandbox;

const MOST_PATH_BYTES: usize = 4096;
const MOST_ANSWER_BYTES: usize = 16 << 20;

impl Service {
    pub fn call(
        &self,
        who: &Token,
        sandbox: &str,
        call: Call,
        source: Source,
        sink: Sink,
    ) -> Result<(), Refusal> {
        let lasting = self.find(who, sandbox)?;
        let (_, policy) = lasting.policy(&self.settings())?;
        // These are how a tenant at its quota finds and ends what is using it.
        let is_brief = matches!(call, Call::Processes | Call::Kill { .. });
        let is_gated_host =
            policy.backend == Backend::Host && policy.gate.default != Some(Verdict::Allow);
        if is_gated_host && !is_brief {
            let message = "on the `host` back end a file call has the server's rights, and no one can approve it";
            return Err(Refusal::new(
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
        call: Call,
        source: Source,
    ) -> Result<Vec<T>, Refusal> {
        let (mut frames, mut answers, mut bytes) = (Decoder::new(MOST_EVENT_BYTES), Vec::new(), 0);
        self.call(who, sandbox, call, source, &mut |chunk| {
            bytes += chunk.len();
            if bytes > MOST_ANSWER_BYTES {
                return Err(Refusal::new(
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

pub fn check_path(path: Vec<u8>) -> Result<OsString, Refusal> {
    if path.is_empty() || path.contains(&0) || path.len() > MOST_PATH_BYTES {
        let remedy = format!("give 1 to {MOST_PATH_BYTES} bytes, with no NUL");
        return Err(Refusal::invalid(
            format!("{} is not a path", quoted(&String::from_utf8_lossy(&path))),
            remedy,
        ));
    }
    Ok(OsString::from_vec(path))
}

pub fn parse_mode(text: &str) -> Result<u32, Refusal> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8)
        .into_iter()
        .find(|mode| *mode <= 0o777);
    mode.ok_or_else(|| {
        Refusal::invalid(
            format!("{} is not a file's mode", quoted(text)),
            "give up to 777 in octal, such as 644",
        )
    })
}

pub(super) fn check_room_to_run(sandbox: &Sandbox) -> Result<(), Refusal> {
    if sandbox
        .disk_used()
        .is_some_and(|used| used >= disk_ceiling(sandbox.disk_limit.0))
    {
        let message = format!(
            "nothing ran: the workspace is far over its disk limit of {}, or has folders nested over 128 deep",
            sandbox.disk_limit
        );
        return Err(Refusal::new(
            Code::Conflict,
            message,
            "delete files through the file routes",
        ));
    }
    Ok(())
}
