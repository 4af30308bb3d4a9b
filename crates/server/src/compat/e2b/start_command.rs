//! A template's start command. No memory is saved, so it runs anew in each sandbox that is created.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error, HumanDuration, Language, RunResult};
use shutfast_service::{Executed, RunHandle, RunRequest};
use tokio::time::{sleep, timeout};

use crate::compat::run::DEFAULT_APPROVAL_TIMEOUT;
use crate::compat::session::CompatSession;
use crate::compat::text::{clip_middle, stderr_with_notes};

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
    let ended = files.app.spawn_run(run.clone(), start, ());
    let failure = async {
        match ended.await? {
            Executed::Ended(ended) if ended.result.exit_code != 0 => {
                Err(command_failed("the start command", &ended.result))
            }
            _ => Ok(()),
        }
    };
    if run.started().await.is_none() {
        // It was refused, or else it waits for a person.
        failure.await?;
        return wait_until_ready(session, ready, last_failure).await;
    }
    tokio::select! {
        biased;
        Err(error) = failure => Err(error),
        waited = wait_until_ready(session, ready, last_failure) => waited,
    }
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
        *last_failure = format!(
            ", and {}",
            command_failed("the ready command", &result).message
        );
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// The error for a command of a template's that ended with another exit code than 0.
pub(super) fn command_failed(what: &str, result: &RunResult) -> Error {
    let mut message = format!("{what} failed with exit code {}", result.exit_code);
    let errors = clip_middle(stderr_with_notes(result).trim_end(), MAX_QUOTED_BYTES);
    if !errors.is_empty() {
        message = format!("{message}: {errors}");
    }
    Error::new(
        Code::Conflict,
        message,
        "correct the template, and build it again",
    )
}
