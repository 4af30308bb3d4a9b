//! A run as other requests see it while it is in progress.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_policy::{Outcome, Refusal, Time};
use shutfast_store::{Token, new_id};
use utoipa::ToSchema;

use crate::capture::Capture;
use crate::job::Control;

pub struct RunHandle {
    pub(super) who: Token,
    pub(super) summary: RunSummary,
    pub(super) capture: Mutex<Capture>,
    steering: Mutex<Steering>,
}

#[derive(Default)]
struct Steering {
    control: Option<Control>,
    cancelled: bool,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct RunSummary {
    pub(super) id: String,
    pub(super) sandbox: Option<String>,
    background: bool,
    pub(super) started_at: Time,
}

/// A run that has not ended, with its output so far.
#[derive(Serialize, ToSchema)]
pub struct PendingRun {
    id: String,
    outcome: Outcome,
    stdout: String,
    stderr: String,
    truncated: bool,
}

impl RunHandle {
    /// Made before the run, so that a caller who hangs up at any point can cancel it.
    pub fn new(who: Token, sandbox: Option<String>, background: bool) -> Result<Arc<Self>, Refusal> {
        let summary = RunSummary { id: new_id("run")?, sandbox, background, started_at: Time::now() };
        Ok(Arc::new(Self { who, summary, capture: Mutex::default(), steering: Mutex::default() }))
    }

    pub fn id(&self) -> &str {
        &self.summary.id
    }

    pub(super) fn is_background(&self) -> bool {
        self.summary.background
    }

    pub fn cancel(&self) {
        let mut steering = self.steering.lock();
        steering.cancelled = true;
        steering.control.iter().for_each(Control::kill);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.steering.lock().cancelled
    }

    pub(super) fn attach(&self, control: Control) {
        let mut steering = self.steering.lock();
        if steering.cancelled {
            control.kill();
        }
        steering.control = Some(control);
    }

    pub fn pending(&self) -> PendingRun {
        let capture = self.capture.lock();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&capture.stdout), text(&capture.stderr));
        PendingRun {
            id: self.id().into(),
            outcome: Outcome::Pending,
            stdout,
            stderr,
            truncated: capture.truncated,
        }
    }
}
