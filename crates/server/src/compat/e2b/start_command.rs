//! A template's start command. No memory is saved, so it runs anew in each sandbox that is created.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error, HumanDuration, Language};
use shutfast_runtime::Stream;
use shutfast_service::{ReaderOptions, RunEvent, RunHandle, RunReader, RunRequest};
use tokio::time::{sleep, timeout};

use crate::compat::run::DEFAULT_APPROVAL_TIMEOUT;
use crate::compat::session::CompatSession;
use crate::compat::text::{append_line, clip_middle, stderr_with_notes};

/// Clients give up on creating a sandbox after a minute.
const READY_TIMEOUT: Duration = Duration::from_secs(50);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const MAX_QUOTED_BYTES: usize = 2000;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StartCommand {
    pub start: Option<String>,
    /// It is run again and again, until it succeeds.
    pub ready: Option<String>,
    pub shell: Language,
    /// As a run names it.
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
}

impl StartCommand {
    /// Returns once the sandbox is ready, and leaves the command running. `env` has the sandbox's own variables.
    pub async fn run(
        &self,
        session: &CompatSession,
        env: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let request = |script: &String| RunRequest {
            code: Some(script.clone()),
            language: Some(self.shell),
            cwd: self.cwd.clone(),
            env: Some(self.env.clone().into_iter().chain(env.clone()).collect()),
            ..RunRequest::default()
        };
        let start = self.start.as_ref().map(request);
        let ready = self.ready.as_ref().map(request);
        let mut last_failure = String::new();
        let started = start_and_wait(session, start, ready, &mut last_failure);
        match timeout(READY_TIMEOUT, started).await {
            Ok(ended) => ended,
            Err(_) => Err(Error::new(
                Code::Conflict,
                format!(
                    "the sandbox was not ready within {}{last_failure}",
                    HumanDuration(READY_TIMEOUT)
                ),
                "correct the template's start or ready command",
            )),
        }
    }
}

async fn start_and_wait(
    session: &CompatSession,
    start: Option<RunRequest>,
    ready: Option<RunRequest>,
    last_failure: &mut String,
) -> Result<(), Error> {
    let Some(start) = start else {
        return wait_until_ready(session, ready, last_failure).await;
    };
    let files = &session.files;
    let run = RunHandle::new(files.who.clone(), Some(files.sandbox.clone()), true)?;
    let start = RunRequest {
        name: Some("start".into()),
        background: Some(true),
        ..start
    };
    *last_failure = ", and the start command had yet to be approved or to leave the queue".into();
    let options = ReaderOptions {
        with_history: true,
        patience: Duration::ZERO,
    };
    let (mut reader, _) = files.app.spawn_followed_run(run, start, options).await?;
    // The first event is its start, or else its end, which the reader then gives again.
    reader.next().await;
    last_failure.clear();
    tokio::select! {
        biased;
        Err(error) = wait_for_success(reader) => Err(error),
        waited = wait_until_ready(session, ready, last_failure) => waited,
    }
}

async fn wait_for_success(mut start: RunReader) -> Result<(), Error> {
    let mut stderr = Vec::new();
    let ending = loop {
        match start.next().await {
            RunEvent::Output(Stream::Stderr, bytes) => {
                stderr.extend(bytes);
                stderr.drain(..stderr.len().saturating_sub(MAX_QUOTED_BYTES));
            }
            RunEvent::Ended(ending) => break ending?,
            _ => {}
        }
    };
    if ending.exit_code == 0 {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&stderr).into_owned();
    let errors = append_line(stderr, &ending.notes.join("; "));
    Err(command_failed(
        "the start command",
        ending.exit_code,
        &errors,
    ))
}

async fn wait_until_ready(
    session: &CompatSession,
    ready: Option<RunRequest>,
    last_failure: &mut String,
) -> Result<(), Error> {
    let Some(ready) = ready else {
        return Ok(());
    };
    let mut pause = FIRST_PAUSE;
    loop {
        let result = session
            .run(ready.clone(), None, DEFAULT_APPROVAL_TIMEOUT)
            .await?;
        if result.exit_code == 0 {
            return Ok(());
        }
        let errors = stderr_with_notes(&result);
        let failure = command_failed("the ready command", result.exit_code, &errors);
        *last_failure = format!(", and {}", failure.message);
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// The error for a command of a template's that ended with another exit code than 0.
pub(super) fn command_failed(what: &str, exit_code: i32, errors: &str) -> Error {
    let mut message = format!("{what} failed with exit code {exit_code}");
    let errors = clip_middle(errors.trim_end(), MAX_QUOTED_BYTES);
    if !errors.is_empty() {
        message = format!("{message}: {errors}");
    }
    Error::new(
        Code::Conflict,
        message,
        "correct the template, and build it again",
    )
}
