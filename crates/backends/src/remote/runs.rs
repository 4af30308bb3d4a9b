//! A run on the other server, streamed.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_protocol::{Ending, Exceeded, ExitStatus, GuestMessage, Stream, WINDOW};

use super::http::{encoded, refusal};
use super::job::{Job, ending};

/// Input that has ended by now goes with the request, which saves a call.
const INPUT_TIMEOUT: Duration = Duration::from_millis(5);
const MAX_EVENT_BYTES: u64 = 256 << 20;
const SIGKILL: u8 = 9;

pub(super) fn perform(job: &Arc<Job>, body: &str) -> Result<Ending, Error> {
    let (lease, input) = (&job.lease, job.whole_input(INPUT_TIMEOUT));
    let mut body: Value = serde_json::from_str(body).expect("the engine wrote it");
    match &input {
        Some(input) => body["stdin_base64"] = BASE64_STANDARD.encode(input).into(),
        None => body["open_stdin"] = true.into(),
    }
    (body["stream"], body["limits"]) = (true.into(), json!({ "timeout": lease.timeout }));
    let response = lease.server.call(
        "POST",
        &format!("{}/runs", lease.route),
        body.to_string(),
        None,
    )?;
    if response.status() == 202 {
        return await_approval(job, &lease.server.read(response)?);
    }
    let (mut events, mut name) = (
        BufReader::new(response.into_body().into_reader()),
        String::new(),
    );
    let lose = |cause: &str| {
        job.give_up(cause);
        lease.server.unreachable(cause)
    };
    loop {
        let mut line = String::new();
        if !events
            .by_ref()
            .take(MAX_EVENT_BYTES)
            .read_line(&mut line)
            .is_ok_and(|_| line.ends_with('\n'))
        {
            return Err(lose("the remote server's answer was cut off"));
        }
        if let Some(next) = line.strip_prefix("event:") {
            name = next.trim().into();
        }
        let Some(data) = line.strip_prefix("data:") else {
            continue;
        };
        let data: Value = serde_json::from_str(data)
            .map_err(|_| lose("the remote server's answer is not shutfast's"))?;
        match &*name {
            "started" if lease.differs_from(&data["enforcement"]) => {
                return Err(lose("the remote sandbox's report has changed"));
            }
            "started" => {
                attend(job, &data, input.is_none()).map_err(|error| lose(&error.to_string()))?
            }
            "stdout" => drop(job.output(Stream::Stdout, &bytes(&data["text"], &data["base64"]))),
            "stderr" => drop(job.output(Stream::Stderr, &bytes(&data["text"], &data["base64"]))),
            "result" => return Ok(conclude(job, &data)),
            "error" => {
                return Err(refusal(&data).unwrap_or_else(|| lose("the remote server failed")));
            }
            _ => {}
        }
    }
}

fn route(run: &Value) -> String {
    format!(
        "/v1/runs/{}",
        encoded(run["id"].as_str().unwrap_or_default().as_bytes())
    )
}

fn bytes(text: &Value, base64: &Value) -> Vec<u8> {
    let raw = base64
        .as_str()
        .into_iter()
        .flat_map(|base64| BASE64_STANDARD.decode(base64))
        .next();
    raw.unwrap_or_else(|| text.as_str().unwrap_or_default().into())
}

/// Passes on a kill, and input. A call that fails here shows in how the run ends, or fails to.
fn attend(job: &Arc<Job>, run: &Value, has_input: bool) -> std::io::Result<()> {
    let (killer, cancel) = (job.clone(), format!("{}/cancel", route(run)));
    std::thread::Builder::new().spawn(move || {
        killer
            .await_kill()
            .then(|| killer.lease.server.json("POST", &cancel, &json!({})))
    })?;
    let (feeder, stdin) = (job.clone(), format!("{}/stdin", route(run)));
    let feed = move || {
        while let Some(input) = feeder.next_input(WINDOW) {
            let (is_last, server) = (input.is_empty(), &feeder.lease.server);
            if server
                .call("POST", &format!("{stdin}?close={is_last}"), input, None)
                .is_err()
                || is_last
            {
                return;
            }
        }
    };
    has_input
        .then(|| std::thread::Builder::new().spawn(feed))
        .transpose()
        .map(drop)
}

/// The other server's gate has asked a person. Our own timeout goes on running.
fn await_approval(job: &Arc<Job>, pending: &Value) -> Result<Ending, Error> {
    let server = &job.lease.server;
    attend(job, pending, false).map_err(|error| server.unreachable(error))?;
    loop {
        let result = server.json("GET", &format!("{}?wait=60s", route(pending)), &Value::Null)?;
        if result["outcome"] != "pending" {
            if job.lease.differs_from(&result["enforcement"]) {
                job.give_up("the remote sandbox's report has changed");
            }
            job.output(
                Stream::Stdout,
                &bytes(&result["stdout"], &result["stdout_base64"]),
            );
            job.output(
                Stream::Stderr,
                &bytes(&result["stderr"], &result["stderr_base64"]),
            );
            return Ok(conclude(job, &result));
        }
    }
}

fn conclude(job: &Job, result: &Value) -> Ending {
    for rich in result["results"].as_array().into_iter().flatten() {
        job.output(Stream::Results, format!("{rich}\n").as_bytes());
    }
    let noted = |words: &str| result["notes"].to_string().contains(words);
    let byte = |key: &str| result[key].as_u64().map(|number| number as u8);
    let exceeded = match result["outcome"].as_str() {
        Some("timeout") => Some(Exceeded::Time),
        Some("out_of_memory") => Some(Exceeded::Memory),
        Some("out_of_disk") => Some(Exceeded::Disk),
        _ => None,
    };
    exceeded
        .into_iter()
        .for_each(|limit| job.tell(GuestMessage::Exceeded(limit)));
    let status = match (byte("exit_code"), byte("signal")) {
        (Some(127), _) if noted("was not found") => ExitStatus::NotFound,
        (Some(code), None) => ExitStatus::Exited(code),
        (_, signal) => ExitStatus::Signaled(signal.unwrap_or(SIGKILL)),
    };
    let used = |key: &str| result["usage"][key].as_u64().unwrap_or(0);
    let (disk_full, state_lost) = (noted("disk limit"), result["state_lost"] == true);
    Ending {
        cpu_ms: used("cpu_ms"),
        peak_memory_bytes: used("peak_memory_bytes"),
        disk_full,
        state_lost,
        warm: result["enforcement"]["warm"] == true,
        ..ending(status)
    }
}
