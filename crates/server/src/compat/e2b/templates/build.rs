//! Carries out a build: makes a sandbox, runs the steps in it, takes a snapshot and tries the start command.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, HumanDuration, Size};
use shutfast_service::{BUILD_LABEL, NewSandbox};
use shutfast_store::{BuildFailure, TemplateBuild};

use super::build_log::BuildLog;
use super::build_sandbox::BuildSandbox;
use super::copy::copy;
use super::names::check_name;
use super::resolve::{BuildSettings, ResolvedTemplate, resolve_template};
use super::steps::{BuildRequest, BuildStep};
use crate::compat::e2b::sandbox::{DEFAULT_HOME, DEFAULT_USER, E2bDetails};
use crate::compat::e2b::start_command::StartCommand;
use crate::compat::session::{CompatCaller, CompatSession};

/// The life of the build's sandbox.
const BUILD_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(3600));
/// What clients build on unless told otherwise. It stands for the template `base`.
const DEFAULT_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
/// Each sandbox's record holds them, for its start command.
const MAX_VARIABLES: Size = Size(128 << 10);

pub(super) struct BuildJob {
    pub caller: CompatCaller,
    pub build: TemplateBuild,
    pub settings: BuildSettings,
    pub request: BuildRequest,
    pub steps: Vec<BuildStep>,
}

impl BuildJob {
    /// The build must have been recorded as started. This records its end.
    pub async fn run(mut self) {
        self.caller.protocol = BUILD_LABEL;
        let mut log = BuildLog::new(self.caller.app.clone(), self.build.id.clone());
        let mut built = self.build_and_tidy(&mut log).await;
        if built.is_ok() {
            built = self.finish(None).await;
        }
        let Err(error) = built else { return };
        let failure = BuildFailure {
            message: error.to_string(),
            step: Some(log.step.clone()),
        };
        let logged = log.add("error", &failure.message).await;
        if let Err(error) = self.finish(Some(failure)).await.and(logged) {
            tracing::error!(
                build = self.build.id,
                "the end of a build was not recorded: {error}"
            );
        }
    }

    async fn finish(&self, failure: Option<BuildFailure>) -> Result<(), Error> {
        let build = self.build.clone();
        let tags = self.settings.tags.clone();
        let finished = self.caller.with_service(move |service, who| {
            let outcome = failure.as_ref().map_or(Ok(&tags[..]), Err);
            service.templates().finish_build(who, &build, outcome)
        });
        finished.await
    }

    async fn build_and_tidy(&self, log: &mut BuildLog) -> Result<(), Error> {
        let base = self.find_base(log).await?;
        let mut env = base.details.env;
        env.extend(base.build_env);
        let settings = BuildSettings {
            profile: base.settings.profile.clone(),
            image: base.settings.image.clone(),
            env,
            cwd: base.details.cwd,
            user: base.details.user,
            start: base.details.start,
            ..self.settings.clone()
        };
        let wanted = NewSandbox {
            limits: Some(settings.limits()),
            ttl: Some(BUILD_TIMEOUT),
            ..base.settings
        };
        let details = json!(E2bDetails::default());
        let session = self
            .caller
            .open(self.build.id.clone(), details, wanted)
            .await?;
        let built = self.build_in(&session, log, settings).await;
        built.and(session.delete().await)
    }

    async fn find_base(&self, log: &BuildLog) -> Result<ResolvedTemplate, Error> {
        let image = self.request.from_image.as_deref();
        if let Some(image) = image.filter(|image| !DEFAULT_IMAGES.contains(image)) {
            log.add("info", &format!("FROM {image}")).await?;
            let mut base = ResolvedTemplate::default();
            base.settings.image = Some(image.into());
            return Ok(base);
        }
        let name = self
            .request
            .from_template
            .clone()
            .unwrap_or_else(|| "base".into());
        log.add("info", &format!("FROM TEMPLATE {name}")).await?;
        self.caller
            .with_service(move |service, who| resolve_template(service, who, &name))
            .await
    }

    async fn build_in(
        &self,
        session: &CompatSession,
        log: &mut BuildLog,
        mut settings: BuildSettings,
    ) -> Result<(), Error> {
        settings.profile = Some(session.info.profile.clone());
        session
            .with_service(|service, who, id| service.templates().check_can_build_in(who, id))
            .await?;
        let mut sandbox = BuildSandbox::new(session, log, settings).await?;
        for (index, step) in self.steps.iter().enumerate() {
            sandbox.log.step = (index + 1).to_string();
            self.check_still_wanted().await?;
            let title = format!("[{}/{}] {}", index + 1, self.steps.len(), step.title());
            sandbox.log.add("info", &title).await?;
            check_copy_is_used(&sandbox, step, &self.steps[index + 1..])?;
            perform(&mut sandbox, step).await?;
            sandbox.unsaved.check(session).await?;
        }

        sandbox.log.step = "finalize".into();
        let BuildRequest {
            start_cmd,
            ready_cmd,
            ..
        } = &self.request;
        let given = |command: &Option<String>| command.clone().filter(|text| !text.is_empty());
        if given(start_cmd).or(given(ready_cmd)).is_some() {
            let inherited = sandbox.settings.start.take().and_then(|base| base.start);
            sandbox.settings.start = Some(StartCommand {
                start: given(start_cmd).or(inherited),
                ready: given(ready_cmd),
                shell: sandbox.shell,
                cwd: sandbox.resolve(".").as_cwd(),
                env: sandbox.settings.env.clone(),
            });
        }
        if let Some(path) = sandbox.unsaved.left_in_tmp(session).await? {
            let warning = format!("/tmp is not saved, so the template lacks {path}");
            sandbox.log.add("warn", &warning).await?;
        }
        // The snapshot comes first, so that it has nothing that the start command leaves, such as a lock file.
        let snapshot = self.save(session, &sandbox.settings).await?;
        try_snapshot(&sandbox, snapshot).await?;
        sandbox.log.add("info", "The template is built").await
    }

    async fn check_still_wanted(&self) -> Result<(), Error> {
        let TemplateBuild { id, template, .. } = self.build.clone();
        let checked = self.caller.with_service(move |service, who| {
            service.callers().check_still_valid(&who.id)?;
            let found = service.store().build(&who.tenant, &template, &id)?;
            found.map(drop).ok_or_else(removed_meanwhile)
        });
        checked.await
    }

    /// Returns the snapshot's id.
    async fn save(
        &self,
        session: &CompatSession,
        settings: &BuildSettings,
    ) -> Result<String, Error> {
        let mut build = self.build.clone();
        build.settings = json!(settings);
        let saved = session.with_service(move |service, who, id| {
            let snapshot = service.sandboxes().create_snapshot(who, id)?;
            build.snapshot = Some(snapshot.id.clone());
            if service.store().save_build(&build)? {
                return Ok(snapshot.id);
            }
            service.snapshots().delete(who, &snapshot.id)?;
            Err(removed_meanwhile())
        });
        saved.await
    }
}

/// Tries the working folder and the start command as a new sandbox would, without what the steps left unsaved or
/// running.
async fn try_snapshot(sandbox: &BuildSandbox<'_>, snapshot: String) -> Result<(), Error> {
    let BuildSettings { cwd, start, .. } = &sandbox.settings;
    if cwd.is_none() && start.is_none() {
        return Ok(());
    }
    let session = sandbox.session;
    session
        .with_service(move |service, who, id| service.sandboxes().roll_back(who, id, &snapshot))
        .await?;
    let folder = sandbox.resolve(".");
    if !sandbox.is_folder(&folder).await? {
        let name = quoted(&folder.0.to_string_lossy());
        return Err(Error::invalid(
            format!("the template would lack its working folder {name}"),
            format!("end with a WORKDIR that is saved, such as {DEFAULT_HOME}"),
        ));
    }
    let Some(start) = start else { return Ok(()) };
    let message = "Trying the start and ready commands";
    sandbox.log.add("info", message).await?;
    start.run(session, &BTreeMap::new()).await
}

/// What is copied to a temporary folder is lost, unless a later command takes it from there.
fn check_copy_is_used(
    sandbox: &BuildSandbox<'_>,
    step: &BuildStep,
    later: &[BuildStep],
) -> Result<(), Error> {
    let BuildStep::Copy(copy) = step else {
        return Ok(());
    };
    let is_command = |step: &BuildStep| matches!(step, BuildStep::Run { .. });
    let target = sandbox.resolve(&copy.target).0;
    if later.iter().any(is_command) || !sandbox.unsaved.is_temporary(&target) {
        return Ok(());
    }
    let name = quoted(&target.to_string_lossy());
    Err(Error::invalid(
        format!("the template would lack {name}, because temporary folders are not saved"),
        format!("copy to {DEFAULT_HOME}"),
    ))
}

async fn perform(sandbox: &mut BuildSandbox<'_>, step: &BuildStep) -> Result<(), Error> {
    match step {
        BuildStep::Run { script, user } => {
            warn_of_other_user(sandbox, user.as_deref()).await?;
            sandbox.run(sandbox.script(script.clone())).await?;
        }
        BuildStep::Copy(step) => copy(sandbox, step).await?,
        BuildStep::Env(pairs) => {
            for (name, value) in pairs {
                let value = sandbox.expand(value).await?;
                let env = &mut sandbox.settings.env;
                env.insert(name.clone(), value);
                let size = env.iter().map(|(name, value)| name.len() + value.len());
                if size.sum::<usize>() as u64 > MAX_VARIABLES.0 {
                    let message = format!("the build's variables are over {MAX_VARIABLES}");
                    return Err(Error::new(
                        Code::TooLarge,
                        message,
                        "put large data in a file",
                    ));
                }
            }
        }
        BuildStep::Workdir(path) => {
            let folder = sandbox.resolve(path);
            sandbox.make_folder(&folder).await?;
            sandbox.settings.cwd = Some(folder.0.to_string_lossy().into_owned());
        }
        BuildStep::User(name) => {
            check_name("a user's name", name.split(':').next().unwrap_or_default())?;
            warn_of_other_user(sandbox, Some(name)).await?;
            sandbox.settings.user = name.split(':').next().map(Into::into);
        }
    }
    Ok(())
}

async fn warn_of_other_user(sandbox: &BuildSandbox<'_>, name: Option<&str>) -> Result<(), Error> {
    let Some(name) = name.filter(|name| ![DEFAULT_USER, "root"].contains(name)) else {
        return Ok(());
    };
    let warning = format!(
        "a sandbox has one user, so {} is that same user",
        quoted(name)
    );
    sandbox.log.add("warn", &warning).await
}

fn removed_meanwhile() -> Error {
    let message = "the template was deleted during its build";
    Error::new(Code::Conflict, message, "build it again")
}
