//! What all calls to the other server share: its URL and token, and how failures become errors.

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use shutfast_api::decoding::read_text;
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Code, Error};
use shutfast_http::{
    BlockingClient, BodyReader, ConnectionSettings, Method, Request, Response, Uri, header,
    is_loopback, parse_url,
};
use shutfast_policy::RemoteSettings;

use super::schemas::ErrorEnvelope;

const CONNECTIONS: ConnectionSettings = ConnectionSettings {
    connect_timeout: Duration::from_secs(5),
    // The other server closes an idle connection after ten seconds.
    keep_idle: Some(Duration::from_secs(5)),
};
const MAX_RESPONSE_BYTES: u64 = 256 << 20;
const MAX_TOKEN_BYTES: usize = 4096;
const MAX_QUOTED_CHARACTERS: usize = 1000;

pub(super) enum RemoteBody {
    Empty,
    Json(Value),
    Bytes(Vec<u8>),
}

pub(super) struct RemoteTransport {
    pub url: String,
    authorization: String,
    http: BlockingClient,
}

impl RemoteTransport {
    pub fn new(settings: &RemoteSettings) -> Result<Self, Error> {
        let url = match &settings.url {
            Some(url) => url.clone(),
            // A variable that is not set is refused below, as an empty one is.
            None => std::env::var("SHUTFAST_URL").unwrap_or_default(),
        };
        let url = url.trim().trim_end_matches('/').to_owned();
        let server = check_url(&url, settings.allow_plain_http)?;
        let authorization = format!("Bearer {}", read_token(settings)?);
        let http =
            BlockingClient::new(&server, CONNECTIONS).map_err(|error| unreachable(&url, error))?;
        Ok(Self {
            url,
            authorization,
            http,
        })
    }

    /// Returns a successful response, or else the server's error. With no `timeout`, the call may take any time.
    pub fn send(
        &self,
        method: Method,
        route: &str,
        body: RemoteBody,
        timeout: Option<Duration>,
    ) -> Result<Response<BodyReader>, Error> {
        let bytes = match body {
            RemoteBody::Empty => Vec::new(),
            RemoteBody::Json(json) => json.to_string().into_bytes(),
            RemoteBody::Bytes(bytes) => bytes,
        };
        let request = self.request(method, route, bytes)?;
        let response = self.http.send(request, timeout);
        self.check_status(response.map_err(|error| self.unreachable(error))?)
    }

    /// Sends a PUT request whose body is streamed from `source`.
    pub fn upload(
        &self,
        route: &str,
        source: &mut dyn Read,
    ) -> Result<Response<BodyReader>, Error> {
        let response = self.http.upload(self.request(Method::PUT, route, source)?);
        self.check_status(response.map_err(|error| self.unreachable(error))?)
    }

    pub fn read_body(&self, response: Response<BodyReader>) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let mut body = response.into_body().take(MAX_RESPONSE_BYTES);
        body.read_to_end(&mut bytes)
            .map_err(|error| self.unreachable(error))?;
        Ok(bytes)
    }

    pub fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(body).map_err(|error| self.malformed(error))
    }

    pub fn read_json<T: DeserializeOwned>(
        &self,
        response: Response<BodyReader>,
    ) -> Result<T, Error> {
        self.parse(&self.read_body(response)?)
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        unreachable(&self.url, cause)
    }

    pub fn malformed(&self, cause: impl Display) -> Error {
        let cause = bounded(&cause.to_string());
        self.unreachable(format_args!("its answer is not shutfast's: {cause}"))
    }

    fn request<B>(&self, method: Method, route: &str, body: B) -> Result<Request<B>, Error> {
        Request::builder()
            .method(method)
            .uri(format!("{}{route}", self.url))
            .header(header::AUTHORIZATION, &self.authorization)
            .body(body)
            .map_err(|error| self.unreachable(error))
    }

    fn check_status(&self, response: Response<BodyReader>) -> Result<Response<BodyReader>, Error> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        match self.read_json::<ErrorEnvelope>(response) {
            Ok(envelope) => Err(relayed(&envelope.error)),
            // The body is probably a reverse proxy's page, and the status says more than a parser's error.
            Err(_) => Err(self.unreachable(format_args!("it answered {status}"))),
        }
    }
}

/// An error of the other server's, as our own caller gets it.
pub(super) fn relayed(error: &Error) -> Error {
    let code = match error.code {
        // The token at fault is ours, not our caller's.
        Code::Unauthorized => Code::IsolationUnavailable,
        code => code,
    };
    let message = format!("the remote server says: {}", bounded(&error.message));
    Error::new(code, message, bounded(&error.remedy))
}

/// Makes text that the other server chose fit for a message.
pub(super) fn bounded(text: &str) -> String {
    let start: String = text.chars().take(MAX_QUOTED_CHARACTERS).collect();
    visible(&start)
}

fn unreachable(url: &str, cause: impl Display) -> Error {
    let cause = format!("the remote server {url} could not be reached: {cause}");
    Error::unavailable(visible(&cause), "check that it is running, and remote.url")
}

fn check_url(url: &str, allow_plain_http: bool) -> Result<Uri, Error> {
    let Some(server) = parse_url(url).filter(|server| server.query().is_none()) else {
        return Err(Error::invalid(
            "nothing ran: the `remote` back end has no URL, or one that cannot be used",
            "set remote.url or SHUTFAST_URL to https://HOST:PORT, with no user name",
        ));
    };
    if server.scheme_str() != Some("https") && !is_loopback(&server) && !allow_plain_http {
        return Err(Error::invalid(
            "nothing ran: without TLS, the token and the code would cross the network in the clear",
            "use an https URL, or set remote.allow_plain_http",
        ));
    }
    Ok(server)
}

fn read_token(settings: &RemoteSettings) -> Result<String, Error> {
    let remedy = "put a token of the other server's in remote.token_file, or in SHUTFAST_TOKEN";
    let text = match &settings.token_file {
        Some(file) => read_text(file, MAX_TOKEN_BYTES).map_err(|error| {
            let file = quoted(&file.to_string_lossy());
            let message = format!("remote.token_file: {file} cannot be read: {error}");
            Error::invalid(message, remedy)
        })?,
        // A variable that is not set is refused below, as an empty one is.
        None => std::env::var("SHUTFAST_TOKEN").unwrap_or_default(),
    };
    let token = text.trim_ascii();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let message =
            "nothing ran: the `remote` back end has no token, or one that is not a single word";
        return Err(Error::invalid(message, remedy));
    }
    Ok(token.to_owned())
}
