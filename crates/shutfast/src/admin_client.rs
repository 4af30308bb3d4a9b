//! Calls a running server's `/v1/admin` routes, for the commands that the state folder alone cannot serve.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueHint};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_http::{
    BlockingClient, ConnectionSettings, Method, Request, StatusCode, header, is_loopback, parse_url,
};

const CONNECTIONS: ConnectionSettings = ConnectionSettings {
    connect_timeout: Duration::from_secs(10),
    keep_idle: None,
};
/// Removing a large workspace is the slowest call.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_TOKEN_FILE_BYTES: usize = 4096;

#[derive(Args)]
pub struct ServerFlags {
    /// The server, such as http://127.0.0.1:7878 [default: $SHUTFAST_URL]
    #[arg(long, value_name = "URL", value_hint = ValueHint::Url)]
    url: Option<String>,
    /// A file that holds a token with the role admin, or audit to only read [default: $SHUTFAST_TOKEN]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    token_file: Option<PathBuf>,
    /// Send the token without TLS to a host other than this one
    #[arg(long)]
    allow_plain_http: bool,
}

pub struct AdminClient {
    url: String,
    token: String,
    http: BlockingClient,
}

impl ServerFlags {
    pub fn connect(&self) -> Result<AdminClient, Error> {
        let given = self.url.clone().or(std::env::var("SHUTFAST_URL").ok());
        let url = given
            .unwrap_or_default()
            .trim()
            .trim_end_matches('/')
            .to_owned();
        let Some(server) = parse_url(&url) else {
            return Err(Error::invalid(
                "the server's URL is missing, or is not an http or https URL",
                "give --url http://127.0.0.1:7878, or set SHUTFAST_URL",
            ));
        };
        if server.scheme_str() != Some("https") && !is_loopback(&server) && !self.allow_plain_http {
            return Err(Error::invalid(
                "without TLS, the token would cross the network in the clear",
                "use an https URL, or give --allow-plain-http",
            ));
        }
        Ok(AdminClient {
            token: self.token()?,
            http: BlockingClient::new(&server, CONNECTIONS)
                .map_err(|error| no_answer(&url, error))?,
            url,
        })
    }

    fn token(&self) -> Result<String, Error> {
        let remedy = "make one with `shutfast token create --tenant NAME --role admin`, and give it in --token-file or SHUTFAST_TOKEN";
        let text = match &self.token_file {
            Some(file) => read_text(file, MAX_TOKEN_FILE_BYTES).map_err(|error| {
                let name = quoted(&file.to_string_lossy());
                Error::invalid(
                    format!("the token in {name} cannot be read: {error}"),
                    remedy,
                )
            })?,
            None => std::env::var("SHUTFAST_TOKEN").unwrap_or_default(),
        };
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [token] => Ok(token.into()),
            _ => Err(Error::invalid(
                "there is no token, or more than one word",
                remedy,
            )),
        }
    }
}

impl AdminClient {
    /// `path` is the segments after `/v1/admin`. The answer is null if it has no body.
    pub fn call(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, Option<String>)],
    ) -> Result<Value, Error> {
        let encode = |text: &str| utf8_percent_encode(text.trim(), NON_ALPHANUMERIC).to_string();
        let segments: Vec<_> = path.iter().map(|segment| encode(segment)).collect();
        let parameters: Vec<_> = query
            .iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", encode(value.as_ref()?))))
            .collect();
        let address = format!(
            "{}/v1/admin/{}?{}",
            self.url,
            segments.join("/"),
            parameters.join("&")
        );
        let request = Request::builder()
            .method(method)
            .uri(address)
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token))
            .body(Vec::new())
            .map_err(|error| no_answer(&self.url, error))?;
        let response = self
            .http
            .send(request, Some(CALL_TIMEOUT))
            .map_err(|error| no_answer(&self.url, error))?;
        let status = response.status();
        if status == StatusCode::NO_CONTENT {
            return Ok(Value::Null);
        }
        let foreign = |_| {
            no_answer(
                &self.url,
                format_args!("it sent {status}, and not shutfast's JSON"),
            )
        };
        let mut answer: Value = serde_json::from_reader(response.into_body()).map_err(foreign)?;
        if status.is_success() {
            return Ok(answer);
        }
        let error = answer.get_mut("error").map(Value::take).unwrap_or_default();
        Err(serde_json::from_value(error).map_err(foreign)?)
    }
}

fn no_answer(url: &str, cause: impl Display) -> Error {
    Error::new(
        Code::Internal,
        format!("the server at {} did not answer: {cause}", quoted(url)),
        "check that it is running, and the URL",
    )
}

/// A value in an answer, as a table shows it.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace('\n', " "),
        other => other.to_string(),
    }
}

/// The items of a list in an answer.
pub fn listed(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
