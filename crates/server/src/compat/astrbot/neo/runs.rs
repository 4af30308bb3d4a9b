//! Shipyard Neo's Python and shell runs.

use std::time::Duration;

use axum::routing::post;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::HumanDuration;
use shutfast_service::RunRequest;

use super::extract::{NeoSandbox, SANDBOX};
use super::files::checked_path;
use super::history::RunAnnotations;
use super::reply::NeoResult;
use crate::compat::astrbot::execution;
use crate::compat::astrbot::execution::AstrBotRun;
use crate::compat::protocol::CompatRouter;
use crate::compat::run::DEFAULT_APPROVAL_TIMEOUT;
use crate::compat::session::{CompatSession, positive_seconds};
use crate::json::Json;

const DEFAULT_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(30));

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route(&format!("{SANDBOX}/python/exec"), post(python))
        .route(&format!("{SANDBOX}/shell/exec"), post(shell))
}

#[derive(Deserialize)]
struct NeoRunOptions {
    timeout: Option<f64>,
    include_code: Option<bool>,
    #[serde(flatten)]
    annotations: RunAnnotations,
}

impl NeoRunOptions {
    /// Returns the run, and the fields that both kinds of run answer with.
    async fn run(
        self,
        session: &CompatSession,
        request: RunRequest,
    ) -> NeoResult<(AstrBotRun, Value)> {
        let timeout = self
            .timeout
            .map_or(Some(DEFAULT_TIMEOUT), |given| positive_seconds(Some(given)));
        // The client hangs up ten seconds after its timeout.
        let approval_timeout = timeout.map_or(DEFAULT_APPROVAL_TIMEOUT, |timeout| {
            timeout.min(DEFAULT_APPROVAL_TIMEOUT)
        });
        let annotations = self.annotations.into_fields()?;
        let run =
            AstrBotRun::execute(session, request, timeout, approval_timeout, annotations).await?;
        let reply = json!({
            "success": run.success, "output": run.output, "error": run.error,
            "execution_id": run.result.id, "execution_time_ms": run.result.duration_ms,
            "enforcement": run.result.enforcement,
        });
        Ok((run, reply))
    }

    /// The code, if the caller asked to have it in the answer, or else null.
    fn echo(&self, code: &str) -> Value {
        (self.include_code == Some(true)).then_some(code).into()
    }
}

#[derive(Deserialize)]
struct NeoPythonRequest {
    code: String,
    #[serde(flatten)]
    options: NeoRunOptions,
}

async fn python(
    NeoSandbox(session): NeoSandbox,
    Json(request): Json<NeoPythonRequest>,
) -> NeoResult {
    let NeoPythonRequest { code, options } = request;
    let echo = options.echo(&code);
    let (run, mut reply) = options
        .run(&session, execution::python_request(code))
        .await?;
    reply["data"] = json!({ "execution_count": run.number, "output": run.display() });
    reply["code"] = echo;
    Ok(Json(reply))
}

#[derive(Deserialize)]
struct NeoShellRequest {
    command: String,
    cwd: Option<String>,
    #[serde(flatten)]
    options: NeoRunOptions,
}

async fn shell(NeoSandbox(session): NeoSandbox, Json(request): Json<NeoShellRequest>) -> NeoResult {
    let NeoShellRequest {
        command,
        cwd,
        options,
    } = request;
    let cwd = cwd
        .map(checked_path)
        .transpose()?
        .map(|cwd| cwd.to_string_lossy().into_owned());
    let echo = options.echo(&command);
    let (run, mut reply) = options
        .run(&session, execution::shell_request(command, cwd))
        .await?;
    reply["exit_code"] = run.result.exit_code.into();
    reply["command"] = echo;
    Ok(Json(reply))
}
