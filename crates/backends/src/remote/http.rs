//! Calls to the other server.

use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::Value;
use shutfast_api::decoding::read_text;
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Code, Error};
use shutfast_egress::tls::cryptography;
use shutfast_policy::RemoteSettings;
use ureq::http::{Request, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Body};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For a call that does no work of a workload's, but may have to start a pod.
const TIMEOUT: Duration = Duration::from_secs(150);
/// Under the ten seconds for which the other server keeps an idle connection.
const KEEP_IDLE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 256 << 20;
const MAX_TOKEN_BYTES: u64 = 4096;

pub(super) struct Server {
    pub url: String,
    authorization: String,
    agent: Agent,
}

pub(super) fn encoded(bytes: &[u8]) -> String {
    percent_encode(bytes, NON_ALPHANUMERIC).to_string()
}

fn token(settings: &RemoteSettings) -> Result<String, Error> {
    let refuse = |cause: String| {
        Error::invalid(
            cause,
            "put a token of the other server's in remote.token_file, or in SHUTFAST_TOKEN",
        )
    };
    let text = match &settings.token_file {
        Some(file) => read_text(file, MAX_TOKEN_BYTES as usize).map_err(|error| {
            refuse(format!(
                "remote.token_file: {} cannot be read: {error}",
                quoted(&file.to_string_lossy())
            ))
        })?,
        None => std::env::var("SHUTFAST_TOKEN").unwrap_or_default(),
    };
    match text.trim_ascii() {
        token if !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Ok(token.to_owned())
        }
        _ => Err(refuse(
            "nothing ran: the `remote` back end has no token, or one that is not a single word"
                .into(),
        )),
    }
}

impl Server {
    pub fn new(settings: &RemoteSettings) -> Result<Self, Error> {
        let url = settings
            .url
            .clone()
            .unwrap_or_else(|| std::env::var("SHUTFAST_URL").unwrap_or_default());
        let url = url.trim().trim_end_matches('/').to_owned();
        let is_plain = |uri: &Uri| {
            uri.query().is_none()
                && uri
                    .authority()
                    .is_some_and(|host| !host.as_str().contains('@'))
        };
        let uri = url.parse().into_iter().find(is_plain).unwrap_or_default();
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_near = host.eq_ignore_ascii_case("localhost")
            || host
                .parse()
                .is_ok_and(|address: IpAddr| address.is_loopback());
        let roots = match uri.scheme_str() {
            Some("https") => rustls_native_certs::load_native_certs().certs,
            Some("http") if is_near || settings.allow_plain_http => Vec::new(),
            Some("http") => {
                let message = "nothing ran: without TLS, the token and the code would cross the network in the clear";
                return Err(Error::invalid(
                    message,
                    "use an https URL, or set remote.allow_plain_http",
                ));
            }
            _ => {
                let message =
                    "nothing ran: the `remote` back end has no URL, or one that cannot be used";
                return Err(Error::invalid(
                    message,
                    "set remote.url or SHUTFAST_URL to https://HOST:PORT, with no user name",
                ));
            }
        };
        let roots: Vec<_> = roots
            .iter()
            .map(|root| Certificate::from_der(root).to_owned())
            .collect();
        let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&roots));
        let config = Agent::config_builder()
            .tls_config(
                tls.unversioned_rustls_crypto_provider(Arc::new(cryptography()))
                    .build(),
            )
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .max_idle_age(KEEP_IDLE)
            .timeout_connect(Some(CONNECT_TIMEOUT));
        Ok(Self {
            url,
            authorization: format!("Bearer {}", token(settings)?),
            agent: config.build().into(),
        })
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        let cause = visible(&format!(
            "the remote server {} could not be reached: {cause}",
            self.url
        ));
        Error::unavailable(cause, "check that it is running, and remote.url")
    }

    /// An answer that is not a success is the refusal that it holds. With no `timeout`, it may take any time.
    pub fn call(
        &self,
        method: &str,
        route: &str,
        body: impl AsSendBody,
        timeout: Option<Duration>,
    ) -> Result<Response<Body>, Error> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{route}", self.url));
        let request = request
            .header("authorization", &self.authorization)
            .body(body)
            .map_err(|error| self.unreachable(error))?;
        let request = self
            .agent
            .configure_request(request)
            .timeout_global(timeout)
            .build();
        let response = self
            .agent
            .run(request)
            .map_err(|error| self.unreachable(error))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let status = response.status();
        Err(self
            .read(response)
            .map_or(None, |answer| refusal(&answer))
            .unwrap_or_else(|| self.unreachable(format_args!("it answered {status}"))))
    }

    pub fn read(&self, response: Response<Body>) -> Result<Value, Error> {
        let mut bytes = Vec::new();
        let read = response
            .into_body()
            .into_reader()
            .take(MAX_ANSWER_BYTES)
            .read_to_end(&mut bytes);
        match read.map_err(|error| self.unreachable(error))? {
            0 => Ok(Value::Null),
            _ => serde_json::from_slice(&bytes)
                .map_err(|_| self.unreachable("its answer is not shutfast's")),
        }
    }

    /// For a call that a healthy server answers at once, and that a caller waits for.
    pub fn promptly(&self, method: &str, route: &str) -> Result<Value, Error> {
        self.read(self.call(method, route, (), Some(CONNECT_TIMEOUT))?)
    }

    pub fn json(&self, method: &str, route: &str, body: &Value) -> Result<Value, Error> {
        self.read(match body {
            Value::Null => self.call(method, route, (), Some(TIMEOUT)),
            body => self.call(method, route, body.to_string(), Some(TIMEOUT)),
        }?)
    }
}

/// The other server's, bounded, and with none of the codes that would blame our own caller's token.
pub(super) fn refusal(answer: &Value) -> Option<Error> {
    let text = |key: &str| {
        answer["error"][key]
            .as_str()
            .map(|text| visible(&text.chars().take(1000).collect::<String>()))
    };
    let code = text("code")?
        .parse()
        .into_iter()
        .find(|code| *code != Code::Unauthorized)
        .unwrap_or(Code::IsolationUnavailable);
    Some(Error::new(
        code,
        format!("the remote server says: {}", text("message")?),
        text("remedy")?,
    ))
}
