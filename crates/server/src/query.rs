//! Query strings. Values are bytes, because a file's name need not be text.

use std::ffi::OsString;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::Uri;
use axum::http::request::Parts;
use shutfast_api::text::quoted;
use shutfast_api::{Error, HumanDuration};
use shutfast_service::check_path;
use tokio::time::Instant;

const MAX_WAIT: HumanDuration = HumanDuration(Duration::from_secs(300));

pub(crate) struct Query(Vec<(String, Vec<u8>)>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        Ok(Self::of(&request.uri))
    }
}

impl Query {
    /// Decodes the query as a form is decoded: `+` is a space.
    pub fn of(uri: &Uri) -> Self {
        let decode = |text: &str| {
            percent_encoding::percent_decode_str(&text.replace('+', " ")).collect::<Vec<u8>>()
        };
        let mut parameters = Vec::new();
        for pair in uri.query().unwrap_or_default().split('&') {
            if pair.is_empty() {
                continue;
            }
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = String::from_utf8_lossy(&decode(name)).into_owned();
            parameters.push((name, decode(value)));
        }
        Self(parameters)
    }

    /// Fails if a parameter is not `known`, or is given twice.
    pub fn check(&self, known: &[String]) -> Result<(), Error> {
        for (at, (name, _)) in self.0.iter().enumerate() {
            if !known.contains(name) {
                let remedy = if known.is_empty() {
                    "this route takes none".into()
                } else {
                    format!("use {}", known.join(", "))
                };
                return Err(Error::invalid(
                    format!("unknown query parameter {}", quoted(name)),
                    remedy,
                ));
            }
            if self.0[..at].iter().any(|(earlier, _)| earlier == name) {
                return Err(Error::invalid(
                    format!("the query parameter `{name}` is given twice"),
                    "keep one",
                ));
            }
        }
        Ok(())
    }

    fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.0
            .iter()
            .find(|(given, _)| given == name)
            .map(|(_, value)| &**value)
    }

    pub fn value<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Error> {
        let invalid = |error| {
            Error::invalid(
                format!("the query parameter `{name}`: {error}"),
                "correct it",
            )
        };
        self.bytes(name)
            .map(|value| String::from_utf8_lossy(value).parse().map_err(invalid))
            .transpose()
    }

    /// The moment at which the `wait` parameter runs out.
    pub fn deadline(&self) -> Result<Instant, Error> {
        let wait = if self.bytes("wait") == Some(b"0") {
            None
        } else {
            self.value::<HumanDuration>("wait")?
        };
        if wait > Some(MAX_WAIT) {
            let message = format!("`wait` is above the limit of {MAX_WAIT}");
            return Err(Error::invalid(message, "wait again when it runs out"));
        }
        Ok(Instant::now() + wait.map_or(Duration::ZERO, |wait| wait.0))
    }

    pub fn is_set(&self, name: &str) -> Result<bool, Error> {
        match self.bytes(name).map(<[u8]>::to_ascii_lowercase).as_deref() {
            None | Some(b"false" | b"0") => Ok(false),
            Some(b"true" | b"1") => Ok(true),
            Some(_) => Err(Error::invalid(
                format!("the query parameter `{name}` is neither true nor false"),
                "correct it",
            )),
        }
    }

    pub fn path(&self, name: &str) -> Result<OsString, Error> {
        let missing = || {
            Error::invalid(
                format!("the query parameter `{name}` is missing"),
                format!("add ?{name}=..."),
            )
        };
        check_path(self.bytes(name).ok_or_else(missing)?.into())
    }

    pub fn path_or_workspace(&self) -> Result<OsString, Error> {
        let given = self.bytes("path").filter(|path| !path.is_empty());
        check_path(given.unwrap_or(b".").into())
    }
}
