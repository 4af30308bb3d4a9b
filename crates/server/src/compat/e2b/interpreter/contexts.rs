//! Creates, finds, restarts and removes contexts.

use axum::body::Body;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language};
use shutfast_runtime::{DEFAULT_INTERPRETER, FileOp};
use shutfast_service::{InterpreterInfo, InterpreterStart, check_path};
use shutfast_store::new_id;

use crate::compat::e2b::envd::ClientPath;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::{DEFAULT_HOME, E2bSandbox};
use crate::extract::PathId;
use crate::files::SandboxFiles;
use crate::json::Json;

/// The languages whose state is kept, each with the id of the context that code gets if it names none.
const DEFAULT_CONTEXTS: [(Language, &str); 3] = [
    (Language::Python, DEFAULT_INTERPRETER),
    (Language::JavaScript, "javascript"),
    (Language::Bash, "bash"),
];

#[derive(Clone, Serialize)]
pub(super) struct CodeContext {
    pub id: String,
    pub language: Language,
    /// Where it starts, as clients know the path.
    pub cwd: String,
    /// How many executions it has begun.
    #[serde(skip)]
    pub count: u64,
}

#[derive(Deserialize)]
pub(super) struct NewCodeContext {
    language: Option<String>,
    cwd: Option<String>,
}

impl CodeContext {
    /// One that `/v1` made is taken for Python's.
    fn of(info: InterpreterInfo) -> Self {
        let start = info.start.unwrap_or_else(|| InterpreterStart {
            language: Language::Python,
            cwd: DEFAULT_HOME.into(),
        });
        Self {
            id: info.name,
            language: start.language,
            cwd: start.cwd,
            count: info.runs,
        }
    }

    /// The default ones come first, and the others in the order of their creation.
    pub fn all(files: &SandboxFiles) -> Result<Vec<Self>, Error> {
        let sandboxes = files.app.service.sandboxes();
        let known = sandboxes.interpreters(&files.who, &files.sandbox)?;
        let languages = sandboxes.languages(&files.who, &files.sandbox)?;
        let mut all = Vec::new();
        for (language, id) in DEFAULT_CONTEXTS {
            if languages.contains(&language) {
                let used = known.iter().find(|info| info.name == id);
                all.push(Self {
                    id: id.into(),
                    language,
                    cwd: DEFAULT_HOME.into(),
                    count: used.map_or(0, |info| info.runs),
                });
            }
        }
        let is_default = |name: &str| DEFAULT_CONTEXTS.iter().any(|(_, id)| *id == name);
        let created = known.into_iter().filter(|info| !is_default(&info.name));
        all.extend(created.map(Self::of));
        Ok(all)
    }

    pub fn find(files: &SandboxFiles, id: &str) -> Result<Self, Error> {
        let found = Self::all(files)?.into_iter().find(|each| each.id == id);
        found.ok_or_else(|| {
            Error::new(
                Code::NotFound,
                format!("there is no context {}", quoted(id)),
                "create one; contexts do not outlast a restart of the server",
            )
        })
    }

    /// `None` for a language whose state is not kept, or that the sandbox lacks.
    pub fn default_for(files: &SandboxFiles, language: Language) -> Result<Option<Self>, Error> {
        let is_default = |each: &Self| DEFAULT_CONTEXTS.contains(&(language, &each.id));
        Ok(Self::all(files)?.into_iter().find(is_default))
    }

    /// Takes its place among the sandbox's interpreters, unless it has one.
    pub fn register(&self, files: &SandboxFiles) -> Result<(), Error> {
        let start = InterpreterStart {
            language: self.language,
            cwd: self.cwd.clone(),
        };
        let sandboxes = files.app.service.sandboxes();
        sandboxes.add_interpreter(&files.who, &files.sandbox, &self.id, start)
    }

    /// Its folder as a run names it.
    pub fn start_folder(&self) -> Option<String> {
        ClientPath::beneath(DEFAULT_HOME, &self.cwd).as_cwd()
    }
}

pub(super) fn parse_language(given: Option<&str>) -> Result<Language, Error> {
    let name = given.unwrap_or_default().trim().to_lowercase();
    if name.is_empty() {
        return Ok(Language::Python);
    }
    name.parse().map_err(|_| {
        Error::invalid(
            format!(
                "shutfast has no interpreter for the language {}",
                quoted(&name)
            ),
            "use python, javascript or bash, or write the code to a file and run it as a command",
        )
    })
}

pub(super) async fn create(
    sandbox: E2bSandbox,
    Json(request): Json<NewCodeContext>,
) -> E2bResult<Json<CodeContext>> {
    let files = &sandbox.session.files;
    let language = parse_language(request.language.as_deref())?;
    if CodeContext::default_for(files, language)?.is_none() {
        return Err(Error::invalid(
            format!("the sandbox cannot keep the state of {language}, so there is no context for it"),
            "use one of the languages in the list of contexts, or run whole programs with `language` alone",
        )
        .into());
    }
    let cwd = request.cwd.filter(|cwd| !cwd.is_empty());
    let cwd = ClientPath::beneath(DEFAULT_HOME, cwd.as_deref().unwrap_or(DEFAULT_HOME));
    let context = CodeContext {
        id: new_id("ctx")?,
        language,
        cwd: cwd.0.to_string_lossy().into_owned(),
        count: 0,
    };
    if let Some(folder) = context.start_folder() {
        // Only a folder that can be entered has a `.` to describe.
        let stat = FileOp::Stat(check_path(format!("{folder}/.").into())?);
        files.call(stat, Body::empty()).await?;
    }
    context.register(files)?;
    Ok(Json(context))
}

pub(super) async fn list(sandbox: E2bSandbox) -> E2bResult<Json<Vec<CodeContext>>> {
    Ok(Json(CodeContext::all(&sandbox.session.files)?))
}

pub(super) async fn restart(sandbox: E2bSandbox, PathId(name): PathId) -> E2bResult<StatusCode> {
    CodeContext::find(&sandbox.session.files, &name)?;
    sandbox
        .session
        .with_service(move |service, who, id| {
            service.sandboxes().restart_interpreter(who, id, &name)
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn remove(sandbox: E2bSandbox, PathId(name): PathId) -> E2bResult<StatusCode> {
    CodeContext::find(&sandbox.session.files, &name)?;
    sandbox
        .session
        .with_service(move |service, who, id| {
            service.sandboxes().remove_interpreter(who, id, &name)
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
