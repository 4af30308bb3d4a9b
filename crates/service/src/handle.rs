//! A run as other requests see it while it is in progress.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_api::{Code, Error, Outcome, Time};
use shutfast_runtime::capture::Capture;
use shutfast_runtime::run::Control;
use shutfast_store::{Approval, Token, new_id};
use utoipa::ToSchema;

use crate::lasting::Halt;

/// Of each stream, so that looking at a run costs little however much it has printed.
const MAX_PENDING_BYTES: usize = 1 << 20;

pub struct RunHandle {
    pub(crate) who: Token,
    pub(crate) summary: RunSummary,
    pub(crate) capture: Mutex<Capture>,
    steering: Mutex<Steering>,
}

#[derive(Default)]
struct Steering {
    control: Option<Control>,
    cancelled: bool,
    halted: Option<Halt>,
    takes_input: bool,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct RunSummary {
    pub(crate) id: String,
    pub(crate) sandbox: Option<String>,
    background: bool,
    pub(crate) started_at: Time,
}

/// A run that has not ended, with its output so far.
#[derive(Serialize, ToSchema)]
pub struct PendingRun {
    id: String,
    // A result has all the other fields too, so only this tells them apart.
    #[schema(value_type = String, pattern = "^pending$")]
    outcome: Outcome,
    pub stdout: String,
    pub stderr: String,
    truncated: bool,
    /// Present until the run starts, if a person must decide.
    #[serde(skip_serializing_if = "Option::is_none")]
    approval: Option<PendingApproval>,
}

#[derive(Serialize, ToSchema)]
struct PendingApproval {
    id: String,
    reason: String,
    expires_at: Time,
}

impl PendingRun {
    pub fn waiting_for(approval: &Approval) -> Self {
        let (id, reason) = (approval.id.clone(), approval.question.reason.clone());
        Self {
            id: approval.run.clone(),
            outcome: Outcome::Pending,
            stdout: String::new(),
            stderr: String::new(),
            truncated: false,
            approval: Some(PendingApproval {
                id,
                reason,
                expires_at: approval.expires_at,
            }),
        }
    }
}

impl RunHandle {
    /// Made before the run, so that a caller who hangs up at any point can cancel it.
    pub fn new(who: Token, sandbox: Option<String>, background: bool) -> Result<Arc<Self>, Error> {
        Ok(Self::with_id(new_id("run")?, who, sandbox, background))
    }

    pub(crate) fn with_id(
        id: String,
        who: Token,
        sandbox: Option<String>,
        background: bool,
    ) -> Arc<Self> {
        let summary = RunSummary {
            id,
            sandbox,
            background,
            started_at: Time::now(),
        };
        Arc::new(Self {
            who,
            summary,
            capture: Mutex::default(),
            steering: Mutex::default(),
        })
    }

    pub fn id(&self) -> &str {
        &self.summary.id
    }

    pub(crate) fn is_background(&self) -> bool {
        self.summary.background
    }

    pub fn cancel(&self) {
        let mut steering = self.steering.lock();
        steering.cancelled = true;
        steering.control.iter().for_each(Control::kill);
    }

    /// Cancels it because its whole sandbox is being ended.
    pub(crate) fn halt(&self, why: Halt) {
        self.steering.lock().halted.get_or_insert(why);
        self.cancel();
    }

    pub(crate) fn halted(&self) -> Option<Halt> {
        self.steering.lock().halted
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.steering.lock().cancelled
    }

    pub(crate) fn attach(&self, control: Control, takes_input: bool) {
        let mut steering = self.steering.lock();
        if steering.cancelled {
            control.kill();
        }
        (steering.control, steering.takes_input) = (Some(control), takes_input);
    }

    /// For a run that has started, and that asked for its input to be kept open.
    pub fn input(&self) -> Result<Control, Error> {
        let steering = self.steering.lock();
        steering
            .control
            .clone()
            .filter(|_| steering.takes_input)
            .ok_or_else(|| {
                Error::new(
                    Code::Conflict,
                    "this run's input is not open",
                    "start it with `open_stdin`, and wait until it has begun",
                )
            })
    }

    pub fn pending(&self) -> PendingRun {
        let capture = self.capture.lock();
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(MAX_PENDING_BYTES)..])
                .into_owned()
        };
        let (stdout, stderr) = (text(&capture.stdout), text(&capture.stderr));
        PendingRun {
            id: self.id().into(),
            outcome: Outcome::Pending,
            stdout,
            stderr,
            truncated: capture.truncated
                || capture.stdout.len().max(capture.stderr.len()) > MAX_PENDING_BYTES,
            approval: None,
        }
    }
}
