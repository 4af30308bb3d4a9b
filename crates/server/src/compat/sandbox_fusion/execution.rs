//! Carries out one `/run_code`: in a fresh sandbox, or in a persistent one if it takes more than one step.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use shutfast_api::{Code, Error, HumanDuration, RunResult, Size};
use shutfast_policy::LimitChanges;
use shutfast_service::{NewSandbox, RunRequest, check_path};
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::reply::{RunCodeReply, succeeded};
use super::request::{CodeSteps, RunCodeRequest};
use crate::compat::run::DEFAULT_APPROVAL_TIMEOUT;
use crate::compat::session::{CompatCaller, MAX_READ_SIZE};
use crate::files::SandboxFiles;
use crate::pacing::Pacer;

/// verl hangs up 10 seconds after both timeouts, and does not try again. A 504 just before that makes it.
const EXTRA_PATIENCE: Duration = Duration::from_secs(8);
/// A sandbox is removed with its request. This bounds the life of one that a crash leaves behind.
const EXTRA_SANDBOX_LIFE: Duration = Duration::from_secs(600);
const MAX_FETCHED_FILES: usize = 1000;

pub(super) async fn run(
    caller: CompatCaller,
    request: RunCodeRequest,
) -> Result<RunCodeReply, Error> {
    let mut steps = request.into_steps()?;
    let patience = steps.compile_timeout.0 + steps.run_timeout.0 + EXTRA_PATIENCE;
    let notes = clamp(&caller, &mut steps)?;
    let pacer = Pacer::new(
        caller.app.clone(),
        caller.who.clone(),
        Some(Instant::now() + patience),
    );
    if steps.compile.is_none() && steps.fetch_files.is_empty() {
        let request = with_limits(steps.run, steps.run_timeout, steps.memory);
        let outcome = pacer.run(request, pacer.wait_for_quota().await?).await?;
        let ran = outcome.result(DEFAULT_APPROVAL_TIMEOUT).await?;
        return Ok(RunCodeReply::new(None, Some(ran), notes));
    }

    if steps.fetch_files.len() > MAX_FETCHED_FILES {
        let message = format!("there are more than {MAX_FETCHED_FILES} `fetch_files`");
        return Err(Error::new(
            Code::TooLarge,
            message,
            "fetch one archive of them",
        ));
    }
    let sandbox = TemporarySandbox::create(&caller, &pacer, steps.memory, patience).await?;
    let mut compiled = None;
    if let Some(compile) = steps.compile {
        compiled = Some(sandbox.run(&pacer, compile, steps.compile_timeout).await?);
    }
    let mut ran = None;
    if compiled.as_ref().is_none_or(succeeded) {
        ran = Some(sandbox.run(&pacer, steps.run, steps.run_timeout).await?);
    }
    let mut reply = RunCodeReply::new(compiled, ran, notes);
    reply.files = sandbox.fetch(steps.fetch_files).await?;
    Ok(reply)
}

/// Lowers the limits to those of the tenant's default profile, and returns a note for each that was lowered.
fn clamp(caller: &CompatCaller, steps: &mut CodeSteps) -> Result<Vec<String>, Error> {
    let allowed = caller.app.service.profiles().default_limits(&caller.who)?;
    let mut notes = Vec::new();
    let mut timeouts = vec![("run_timeout", &mut steps.run_timeout)];
    if steps.compile.is_some() {
        timeouts.push(("compile_timeout", &mut steps.compile_timeout));
    }
    for (field, timeout) in timeouts {
        if *timeout > allowed.timeout {
            *timeout = allowed.timeout;
            notes.push(format!("`{field}` was lowered to the profile's {timeout}"));
        }
    }
    if steps.memory.is_some_and(|memory| memory > allowed.memory) {
        steps.memory = None;
        notes.push(format!(
            "`memory_limit_MB` was lowered to the profile's {}",
            allowed.memory
        ));
    }
    Ok(notes)
}

fn with_limits(
    mut request: RunRequest,
    timeout: HumanDuration,
    memory: Option<Size>,
) -> RunRequest {
    request.limits = Some(LimitChanges {
        timeout: Some(timeout),
        memory,
        ..LimitChanges::default()
    });
    request
}

/// A persistent sandbox that is deleted when this is dropped.
struct TemporarySandbox(SandboxFiles);

impl TemporarySandbox {
    async fn create(
        caller: &CompatCaller,
        pacer: &Pacer,
        memory: Option<Size>,
        patience: Duration,
    ) -> Result<Self, Error> {
        let permit = pacer.wait_for_quota().await?;
        let CompatCaller { app, who, .. } = caller.clone();
        let created = caller.app.blocking(move |_| {
            let ttl = HumanDuration(2 * patience + EXTRA_SANDBOX_LIFE);
            let request = NewSandbox {
                limits: Some(LimitChanges {
                    memory,
                    ..LimitChanges::default()
                }),
                ttl: Some(ttl.min(app.service.server_settings().sandbox_ttl)),
                ..NewSandbox::default()
            };
            let sandboxes = app.service.sandboxes();
            let sandbox = sandboxes.create_with_permit(&who, request, permit)?.id;
            Ok(Self(SandboxFiles { app, who, sandbox }))
        });
        created.await
    }

    async fn run(
        &self,
        pacer: &Pacer,
        request: RunRequest,
        timeout: HumanDuration,
    ) -> Result<RunResult, Error> {
        let request = with_limits(request, timeout, None);
        let permit = pacer.wait_for_quota().await?;
        let outcome = pacer
            .run_in(Some(self.0.sandbox.clone()), request, permit)
            .await?;
        outcome.result(DEFAULT_APPROVAL_TIMEOUT).await
    }

    /// A path that is not a regular file is left out, as it is by SandboxFusion.
    async fn fetch(&self, paths: Vec<String>) -> Result<BTreeMap<String, String>, Error> {
        let mut files = BTreeMap::new();
        let mut room = MAX_READ_SIZE;
        for path in paths {
            let checked = check_path(path.clone().into_bytes())?;
            match self.0.read(checked, room).await {
                Ok(content) => {
                    room.0 -= content.len() as u64;
                    files.insert(path, BASE64_STANDARD.encode(content));
                }
                Err(error) if matches!(error.code, Code::NotFound | Code::InvalidRequest) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(files)
    }
}

impl Drop for TemporarySandbox {
    fn drop(&mut self) {
        let SandboxFiles { app, who, sandbox } = self.0.clone();
        // With no runtime the server is stopping, and the sandbox is left to expire.
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn_blocking(move || {
                if let Err(error) = app.service.sandboxes().delete(&who, &sandbox) {
                    tracing::error!(sandbox, "a sandbox could not be deleted: {error}");
                }
            });
        }
    }
}
