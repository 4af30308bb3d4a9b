//! Work as another server's HTTP API takes it, so that its own gate and log see what ours did.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde_json::json;
use shutfast_api::{Error, HumanDuration};
use shutfast_policy::Policy;
use shutfast_protocol::{CpuLimit, Streams};

use crate::request::{DEFAULT_INTERPRETER, ExecMode, ProcessOptions, RunStep, Work};

/// `is_allowed_by_rules` says that rules allowed the step with no one asked.
pub fn api_body(
    step: &RunStep,
    is_allowed_by_rules: bool,
    options: &ProcessOptions,
    policy: &Policy,
    mode: ExecMode,
    cpu_limit: Option<&CpuLimit>,
) -> Result<String, Error> {
    let mut body = match &step.work {
        Work::Command(argv) => json!({ "command": texts(argv)? }),
        Work::Code {
            language,
            source,
            arguments,
            filename,
        } => json!({
            "code": text(source)?,
            "language": language,
            "args": texts(arguments)?,
            "filename": filename,
            "stateful": mode == ExecMode::Cell,
        }),
    };
    if is_allowed_by_rules && step.notebook.is_some() {
        // Under any rule, the other server runs shell lines as our gate read them, with values as mere words.
        body["extra_gate"] = json!({ "allow": ["true"] });
    }
    let mut env: BTreeMap<_, _> = options.env.iter().cloned().collect();
    env.extend(policy.env.clone());
    body["env"] = json!(env);
    let folder = options.folder.as_ref();
    body["cwd"] = json!(folder.map(|it| text(it.as_encoded_bytes())).transpose()?);
    body["merge_stderr"] = json!(options.streams != Streams::Separate);
    // An older server knows none of these fields, so they are sent only if they are used.
    let cell = &options.cell;
    if cell.interpreter != DEFAULT_INTERPRETER {
        body["interpreter"] = json!(cell.interpreter);
    }
    if let Some(folder) = &cell.start_folder {
        body["interpreter_cwd"] = json!(text(folder.as_encoded_bytes())?);
    }
    if cell.has_details {
        body["detailed_results"] = json!(true);
    }
    if let Some(limit) = cpu_limit {
        body["limits"] = json!({ "cpu_time": HumanDuration(limit.max()) });
    }
    Ok(body.to_string())
}

fn text(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).map_err(|_| {
        Error::invalid(
            "nothing ran: the `remote` back end takes only UTF-8 code and arguments",
            "convert them",
        )
    })
}

fn texts(words: &[OsString]) -> Result<Vec<&str>, Error> {
    let words = words.iter();
    words.map(|word| text(word.as_encoded_bytes())).collect()
}
