//! The sandbox in which a template is built, with the folder and variables that its steps have set.

use std::ffi::OsString;
use std::path::Path;

use axum::body::Body;
use shutfast_api::{Code, Error, Language, RunResult};
use shutfast_runtime::{FileOp, FileStatus};
use shutfast_service::{RunHandle, RunRequest};

use super::build_log::{BuildLog, LoggedOutput};
use super::resolve::BuildSettings;
use super::unsaved_files::UnsavedFiles;
use crate::compat::e2b::envd::ClientPath;
use crate::compat::e2b::sandbox::DEFAULT_HOME;
use crate::compat::e2b::start_command::command_failed;
use crate::compat::session::CompatSession;
use crate::compat::text::stderr_with_notes;
use crate::held_runs::FirstOutcome;

pub(super) struct BuildSandbox<'a> {
    pub session: &'a CompatSession,
    pub log: &'a mut BuildLog,
    pub settings: BuildSettings,
    pub shell: Language,
    pub unsaved: UnsavedFiles,
}

impl<'a> BuildSandbox<'a> {
    pub async fn new(
        session: &'a CompatSession,
        log: &'a mut BuildLog,
        settings: BuildSettings,
    ) -> Result<Self, Error> {
        let mut sandbox = Self {
            session,
            log,
            settings,
            shell: Language::Bash,
            unsaved: UnsavedFiles::before_steps(session).await?,
        };
        let info = &session.info;
        if info.image.is_some() && sandbox.stat("/bin/bash".into()).await?.is_none() {
            sandbox.shell = Language::Sh;
        }
        if !sandbox.unsaved.saves_root {
            let warning = format!(
                "only {DEFAULT_HOME} is saved, because the build is not in an image on the `native` back end"
            );
            sandbox.log.add("warn", &warning).await?;
        }
        Ok(sandbox)
    }

    /// A relative path is taken from the working folder.
    pub fn resolve(&self, path: &str) -> ClientPath {
        let folder = self.settings.cwd.as_deref().unwrap_or(DEFAULT_HOME);
        ClientPath::beneath(
            if path.starts_with('~') {
                DEFAULT_HOME
            } else {
                folder
            },
            path,
        )
    }

    pub fn script(&self, script: String) -> RunRequest {
        RunRequest {
            code: Some(script),
            language: Some(self.shell),
            cwd: self.resolve(".").as_cwd(),
            env: Some(self.settings.env.clone()),
            ..RunRequest::default()
        }
    }

    /// Runs in the background, so that the build's time limit holds and not the profile's. Its output is logged.
    pub async fn run(&self, request: RunRequest) -> Result<(), Error> {
        let files = &self.session.files;
        let run = RunHandle::new(files.who.clone(), Some(files.sandbox.clone()), true)?;
        let output = LoggedOutput::new(self.log.clone());
        let outcome = files
            .app
            .hold_observed_run(run, request, None, output)
            .await?;
        let was_logged = matches!(outcome, FirstOutcome::Ended(_));
        let result = outcome
            .result(files.app.service.server_settings().approval_timeout)
            .await?;
        let log = self.log.clone();
        let finish = files.app.blocking(move |app| {
            if !was_logged {
                log.add_output(&result.stdout);
                log.add_output(&result.stderr);
            }
            app.service.store().mark_read(&result.id)?;
            succeeded(result)
        });
        finish.await.map(drop)
    }

    /// Replaces the variables in the value of an ENV step, as a shell does between double quotes.
    pub async fn expand(&self, value: &str) -> Result<String, Error> {
        if !value.contains('$') {
            return Ok(value.into());
        }
        let escaped = value
            .replace('\\', r"\\")
            .replace('"', r#"\""#)
            .replace('`', r"\`")
            .replace("$(", r"\$(");
        let request = self.script(format!(r#"printf %s "{escaped}""#));
        let patience = self
            .session
            .files
            .app
            .service
            .server_settings()
            .approval_timeout;
        let result = succeeded(self.session.run(request, None, patience).await?)?;
        if result.truncated {
            let message = "the variable's value is over the profile's `output` limit";
            return Err(Error::new(
                Code::TooLarge,
                message,
                "put large data in a file",
            ));
        }
        Ok(result.stdout)
    }

    /// `None` if there is no such file.
    pub async fn stat(&self, path: OsString) -> Result<Option<FileStatus>, Error> {
        match self
            .session
            .files
            .call_for_status(FileOp::Stat(path), Body::empty())
            .await
        {
            Err(error) if error.code == Code::NotFound => Ok(None),
            status => status.map(Some),
        }
    }

    /// It may be a link to a folder.
    pub async fn is_folder(&self, path: &ClientPath) -> Result<bool, Error> {
        let itself = Path::new(&path.inside()).join(".");
        Ok(self.stat(itself.into()).await?.is_some())
    }

    pub async fn make_folder(&self, path: &ClientPath) -> Result<(), Error> {
        if !self.is_folder(path).await? {
            let make = FileOp::MakeFolder(path.inside());
            self.session.files.call(make, Body::empty()).await?;
        }
        Ok(())
    }
}

fn succeeded(result: RunResult) -> Result<RunResult, Error> {
    if result.exit_code != 0 {
        let errors = stderr_with_notes(&result);
        return Err(command_failed("the command", result.exit_code, &errors));
    }
    Ok(result)
}
