//! One method for each route that the back end uses.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shutfast_api::{Enforcement, Error, HumanDuration, Outcome, RunResult};
use shutfast_http::{BodyReader, Method, StatusCode};
use shutfast_policy::{LimitChanges, RemoteSettings};

use super::events::RemoteEvents;
use super::schemas::{
    EnforcementField, IdField, OutcomeField, RemoteFile, RemoteFileList, RemoteProcess,
    RemoteProcessList, RunInput, SandboxTerms,
};
use super::transport::{RemoteBody, RemoteTransport};

/// For a call that a healthy server answers at once.
const SHORT_TIMEOUT: Option<Duration> = Some(Duration::from_secs(5));
/// For a call that runs no workload, but for which the server may have to start a pod.
const LONG_TIMEOUT: Option<Duration> = Some(Duration::from_secs(150));
/// For a call that lasts as long as a run or a file operation, which have deadlines of their own.
const NO_TIMEOUT: Option<Duration> = None;

pub struct RemoteClient {
    transport: RemoteTransport,
}

pub struct CreatedSandbox {
    pub id: String,
    /// These are parsed apart from the id, so that a sandbox whose report cannot be read can still be deleted.
    pub terms: serde_json::Result<SandboxTerms>,
}

pub enum RunStart {
    Streaming(RemoteEvents),
    /// The server's gate has asked a person.
    AwaitingApproval {
        run: String,
    },
}

impl RemoteClient {
    /// Checks the URL and reads the token. It does not connect.
    pub fn new(settings: &RemoteSettings) -> Result<Self, Error> {
        let transport = RemoteTransport::new(settings)?;
        Ok(Self { transport })
    }

    pub fn url(&self) -> &str {
        &self.transport.url
    }

    /// The error for a call that broke off.
    pub fn unreachable(&self, cause: impl Display) -> Error {
        self.transport.unreachable(cause)
    }

    /// The error for a response that does not fit the API.
    pub fn malformed(&self, cause: impl Display) -> Error {
        self.transport.malformed(cause)
    }

    /// Creates a sandbox that the server removes after `ttl`, and does not stop for idleness before then.
    pub fn create_sandbox(
        &self,
        profile: Option<&str>,
        limits: LimitChanges,
        ttl: HumanDuration,
    ) -> Result<CreatedSandbox, Error> {
        let request = json!({ "profile": profile, "limits": limits, "ttl": ttl, "idle": ttl });
        let request = RemoteBody::Json(request);
        let response = self.call(Method::POST, "/v1/sandboxes", request, LONG_TIMEOUT)?;
        let IdField { id } = self.transport.parse(&response)?;
        let terms = serde_json::from_slice(&response);
        Ok(CreatedSandbox { id, terms })
    }

    /// The sandbox's present report, or `None` if it has stopped.
    pub fn sandbox_report(&self, sandbox: &str) -> Result<Option<Enforcement>, Error> {
        let route = sandbox_route(sandbox);
        let response = self.call(Method::GET, &route, RemoteBody::Empty, SHORT_TIMEOUT)?;
        let EnforcementField { enforcement } = self.transport.parse(&response)?;
        Ok(enforcement)
    }

    pub fn extend_sandbox(&self, sandbox: &str, ttl: HumanDuration) -> Result<(), Error> {
        let route = sandbox_route(sandbox) + "/extend";
        let request = RemoteBody::Json(json!({ "ttl": ttl }));
        self.call(Method::POST, &route, request, LONG_TIMEOUT)?;
        Ok(())
    }

    pub fn delete_sandbox(&self, sandbox: &str) -> Result<(), Error> {
        let route = sandbox_route(sandbox);
        self.call(Method::DELETE, &route, RemoteBody::Empty, SHORT_TIMEOUT)?;
        Ok(())
    }

    /// Starts a run. `request` is the JSON of a run request, to which this adds the input and the time limit.
    pub fn start_run(
        &self,
        sandbox: &str,
        mut request: Value,
        input: &RunInput,
        timeout: HumanDuration,
    ) -> Result<RunStart, Error> {
        match input {
            RunInput::Whole(bytes) => {
                request["stdin_base64"] = BASE64_STANDARD.encode(bytes).into();
            }
            RunInput::Streamed => request["open_stdin"] = true.into(),
        }
        request["stream"] = true.into();
        request["limits"]["timeout"] = json!(timeout);
        let route = sandbox_route(sandbox) + "/runs";
        let request = RemoteBody::Json(request);
        let response = self
            .transport
            .send(Method::POST, &route, request, NO_TIMEOUT)?;
        if response.status() == StatusCode::ACCEPTED {
            let IdField { id } = self.transport.read_json(response)?;
            return Ok(RunStart::AwaitingApproval { run: id });
        }
        Ok(RunStart::Streaming(RemoteEvents(response.into_body())))
    }

    /// Waits a minute for the run to end, and returns `None` if it has not.
    pub fn wait_for_run(&self, run: &str) -> Result<Option<RunResult>, Error> {
        let route = run_route(run) + "?wait=60s";
        let response = self.call(Method::GET, &route, RemoteBody::Empty, LONG_TIMEOUT)?;
        let OutcomeField { outcome } = self.transport.parse(&response)?;
        if outcome == Outcome::Pending {
            return Ok(None);
        }
        self.transport.parse(&response).map(Some)
    }

    pub fn write_stdin(&self, run: &str, bytes: Vec<u8>, close: bool) -> Result<(), Error> {
        let route = format!("{}/stdin?close={close}", run_route(run));
        self.call(Method::POST, &route, RemoteBody::Bytes(bytes), NO_TIMEOUT)?;
        Ok(())
    }

    pub fn cancel_run(&self, run: &str) -> Result<(), Error> {
        let route = run_route(run) + "/cancel";
        let request = RemoteBody::Json(json!({}));
        self.call(Method::POST, &route, request, LONG_TIMEOUT)?;
        Ok(())
    }

    pub fn read_file(&self, sandbox: &str, path: &OsStr) -> Result<BodyReader, Error> {
        self.download(&file_route(sandbox, "files", path))
    }

    pub fn write_file(
        &self,
        sandbox: &str,
        path: &OsStr,
        mode: Option<u32>,
        content: &mut dyn Read,
    ) -> Result<RemoteFile, Error> {
        let mut route = file_route(sandbox, "files", path);
        if let Some(mode) = mode {
            route += &format!("&mode={mode:o}");
        }
        let response = self.transport.upload(&route, content)?;
        self.transport.read_json(response)
    }

    pub fn stat_file(&self, sandbox: &str, path: &OsStr) -> Result<RemoteFile, Error> {
        self.fetch(Method::GET, &file_route(sandbox, "files/stat", path))
    }

    pub fn list_folder(&self, sandbox: &str, path: &OsStr) -> Result<Vec<RemoteFile>, Error> {
        let route = file_route(sandbox, "files/list", path);
        let RemoteFileList { entries } = self.fetch(Method::GET, &route)?;
        Ok(entries)
    }

    pub fn make_folder(&self, sandbox: &str, path: &OsStr) -> Result<RemoteFile, Error> {
        self.fetch(Method::PUT, &file_route(sandbox, "folders", path))
    }

    pub fn move_file(&self, sandbox: &str, from: &OsStr, to: &OsStr) -> Result<RemoteFile, Error> {
        let route = file_route(sandbox, "files/move", from) + "&to=" + &escape(to);
        self.fetch(Method::POST, &route)
    }

    pub fn delete_file(&self, sandbox: &str, path: &OsStr, recursive: bool) -> Result<(), Error> {
        let route = file_route(sandbox, "files", path) + &format!("&recursive={recursive}");
        self.call(Method::DELETE, &route, RemoteBody::Empty, NO_TIMEOUT)?;
        Ok(())
    }

    /// Downloads a folder as a tar archive.
    pub fn pack_folder(&self, sandbox: &str, path: &OsStr) -> Result<BodyReader, Error> {
        self.download(&file_route(sandbox, "archive", path))
    }

    pub fn pack_workspace(&self, sandbox: &str) -> Result<BodyReader, Error> {
        let route = file_route(sandbox, "archive", ".".as_ref());
        self.download(&format!("{route}&exact=true"))
    }

    pub fn unpack_archive(
        &self,
        sandbox: &str,
        path: &OsStr,
        archive: &mut dyn Read,
    ) -> Result<(), Error> {
        let route = file_route(sandbox, "archive", path);
        let response = self.transport.upload(&route, archive)?;
        self.transport.read_body(response)?;
        Ok(())
    }

    pub fn list_processes(&self, sandbox: &str) -> Result<Vec<RemoteProcess>, Error> {
        let route = sandbox_route(sandbox) + "/processes";
        let RemoteProcessList { processes } = self.fetch(Method::GET, &route)?;
        Ok(processes)
    }

    pub fn kill_process(&self, sandbox: &str, pid: i32) -> Result<(), Error> {
        let route = format!("{}/processes/{pid}", sandbox_route(sandbox));
        self.call(Method::DELETE, &route, RemoteBody::Empty, NO_TIMEOUT)?;
        Ok(())
    }

    /// An interpreter's name has no character that a URL would need escaped.
    pub fn end_interpreter(&self, sandbox: &str, name: &str) -> Result<(), Error> {
        let route = format!("{}/interpreters/{name}", sandbox_route(sandbox));
        self.call(Method::DELETE, &route, RemoteBody::Empty, NO_TIMEOUT)?;
        Ok(())
    }

    /// Returns the response's body. Reading it to the end frees the connection for the next call.
    fn call(
        &self,
        method: Method,
        route: &str,
        body: RemoteBody,
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>, Error> {
        let response = self.transport.send(method, route, body, timeout)?;
        self.transport.read_body(response)
    }

    fn fetch<T: DeserializeOwned>(&self, method: Method, route: &str) -> Result<T, Error> {
        let response = self.call(method, route, RemoteBody::Empty, NO_TIMEOUT)?;
        self.transport.parse(&response)
    }

    fn download(&self, route: &str) -> Result<BodyReader, Error> {
        let response = self
            .transport
            .send(Method::GET, route, RemoteBody::Empty, NO_TIMEOUT)?;
        Ok(response.into_body())
    }
}

fn escape(text: impl AsRef<OsStr>) -> String {
    percent_encode(text.as_ref().as_encoded_bytes(), NON_ALPHANUMERIC).to_string()
}

fn sandbox_route(sandbox: &str) -> String {
    format!("/v1/sandboxes/{}", escape(sandbox))
}

fn file_route(sandbox: &str, resource: &str, path: &OsStr) -> String {
    format!(
        "{}/{resource}?path={}",
        sandbox_route(sandbox),
        escape(path)
    )
}

fn run_route(run: &str) -> String {
    format!("/v1/runs/{}", escape(run))
}
