//! Shipyard Neo's Python and shell runs.

use std::time::Duration;

use axum::routing::post;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::HumanDuration;
use shutfast_service::RunRequest;

use super::files::checked;
use super::history::Remarks;
use super::{Reply, SANDBOX, Sandbox};
use crate::body::Json;
use crate::compat::Routes;
use crate::compat::astrbot::execution::{self, Execution};
use crate::compat::running::LONG_TIMEOUT;
use crate::compat::session::{Session, seconds};

const USUAL_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(30));

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(&format!("{SANDBOX}/python/exec"), post(python))
        .route(&format!("{SANDBOX}/shell/exec"), post(shell))
}

#[derive(Deserialize)]
struct Options {
    timeout: Option<f64>,
    include_code: Option<bool>,
    #[serde(flatten)]
    remarks: Remarks,
}

impl Options {
    /// Also gives the fields that both kinds of run answer with.
    async fn run(self, session: &Session, request: RunRequest) -> Reply<(Execution, Value)> {
        let timeout = self
            .timeout
            .map_or(Some(USUAL_TIMEOUT), |given| seconds(Some(given)));
        // The client hangs up ten seconds after its timeout.
        let approval_wait = timeout.map_or(LONG_TIMEOUT, |timeout| timeout.min(LONG_TIMEOUT));
        let ran = Execution::of(
            session,
            request,
            (timeout, approval_wait),
            self.remarks.check()?,
        )
        .await?;
        let reply = json!({
            "success": ran.success, "output": ran.output, "error": ran.error,
            "execution_id": ran.result.id, "execution_time_ms": ran.result.duration_ms,
            "enforcement": ran.result.enforcement,
        });
        Ok((ran, reply))
    }

    fn echo(&self, code: &str) -> Value {
        (self.include_code == Some(true)).then_some(code).into()
    }
}

#[derive(Deserialize)]
struct Cell {
    code: String,
    #[serde(flatten)]
    options: Options,
}

async fn python(Sandbox(session): Sandbox, Json(Cell { code, options }): Json<Cell>) -> Reply {
    let echo = options.echo(&code);
    let (ran, mut reply) = options.run(&session, execution::python(code)).await?;
    reply["data"] = json!({ "execution_count": ran.number, "output": ran.display() });
    reply["code"] = echo;
    Ok(Json(reply))
}

#[derive(Deserialize)]
struct Script {
    command: String,
    cwd: Option<String>,
    #[serde(flatten)]
    options: Options,
}

async fn shell(
    Sandbox(session): Sandbox,
    Json(Script {
        command,
        cwd,
        options,
    }): Json<Script>,
) -> Reply {
    let cwd = cwd
        .map(checked)
        .transpose()?
        .map(|cwd| cwd.to_string_lossy().into_owned());
    let echo = options.echo(&command);
    let (ran, mut reply) = options
        .run(&session, execution::shell(command, cwd))
        .await?;
    reply["exit_code"] = ran.result.exit_code.into();
    reply["command"] = echo;
    Ok(Json(reply))
}
