//! A run in progress, and at last its result.

use std::ffi::OsString;

use shutfast_guest::protocol::Stream;
use shutfast_policy::{Limits, Refusal, RunResult};

use crate::capture::Capture;
use crate::job::{Control, Job, lost};
use crate::outcome::{self, Audience, Circumstances};

pub struct Run {
    pub(crate) id: String,
    pub(crate) job: Job,
    pub(crate) program: OsString,
    pub(crate) limits: Limits,
    pub(crate) audience: Audience,
}

impl Run {
    pub fn control(&self) -> Control {
        self.job.control.clone()
    }

    /// Waits for more output. `None` when the run has ended.
    pub fn next_output(&mut self) -> Option<(Stream, Vec<u8>)> {
        self.job.next_output()
    }

    /// Waits for the end. The result holds the output not yet taken, up to the output limit.
    pub fn result(mut self) -> Result<RunResult, Refusal> {
        let mut capture = Capture::new(self.limits.output);
        while let Some((stream, bytes)) = self.next_output() {
            capture.push(stream, &bytes);
        }
        self.result_with(capture)
    }

    pub(crate) fn result_with(mut self, mut capture: Capture) -> Result<RunResult, Refusal> {
        let (finish, results) = (self.job.take_finish()?, capture.results());
        let Capture { stdout, stderr, truncated, .. } = capture;
        let circumstances = Circumstances {
            program: &self.program,
            limits: &self.limits,
            audience: &self.audience,
            truncated,
        };
        let verdict = outcome::judge(&finish, &circumstances).map_err(lost)?;
        let mut result = RunResult {
            id: self.id,
            outcome: verdict.outcome,
            exit_code: verdict.exit_code,
            signal: verdict.signal,
            stdout: String::new(),
            stderr: String::new(),
            stdout_base64: None,
            stderr_base64: None,
            truncated,
            duration_ms: (finish.at - self.job.started).as_millis() as u64,
            usage: verdict.usage,
            results,
            state_lost: finish.ending.is_ok_and(|ending| ending.state_lost),
            notes: verdict.notes,
            enforcement: self.job.sandbox.enforcement.clone(),
        };
        result.set_output(stdout, stderr, truncated);
        Ok(result)
    }
}
