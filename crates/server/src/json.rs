//! JSON in requests and responses.

use std::io;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shutfast_api::decoding::decode;
use shutfast_api::text::visible;
use shutfast_api::{Cause, Error};
use shutfast_store::StoredAnswer;

use crate::body::{read_file_chunk, read_to_end, too_large};
use crate::error::{ApiError, internal_error};

const MAX_JSON_BYTES: usize = 64 << 20;
/// A tiny value costs many times its bytes once parsed.
const MAX_JSON_VALUES: usize = 200_000;
/// A larger body is parsed on a blocking thread, where it holds up no other request.
const MAX_INLINE_PARSE_BYTES: usize = 64 << 10;
/// The most that an error quotes of the parser's message, or of a field's path.
const MAX_QUOTED_CHARS: usize = 400;
/// The parser's names for types, and JSON's.
const TYPE_NAMES: [(&str, &str); 8] = [
    (", expected f64", ", expected a number"),
    (
        ", expected u16",
        ", expected a whole number from 0 to 65535",
    ),
    (
        ", expected u32",
        ", expected a whole number from 0 to 4294967295",
    ),
    (", expected u64", ", expected a whole number, 0 or more"),
    (", expected a sequence", ", expected an array"),
    (", expected a map", ", expected an object"),
    ("invalid type: sequence", "invalid type: array"),
    ("invalid type: map", "invalid type: object"),
];

/// Like `axum::Json`, but with limits, and with errors that name the field.
pub(crate) struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        json_text(serde_json::to_string(&self.0).expect("answers are plain data"))
    }
}

/// Any content type is taken for JSON, since `curl -d` sends a wrong one. An empty body is `{}`.
impl<T: DeserializeOwned + Send + 'static, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = read_to_end(request.into_body(), MAX_JSON_BYTES).await?;
        let parsed = if bytes.len() <= MAX_INLINE_PARSE_BYTES {
            parse(&bytes)
        } else {
            tokio::task::spawn_blocking(move || parse(&bytes))
                .await
                .map_err(|_| internal_error())?
        };
        Ok(Self(parsed?))
    }
}

pub(crate) fn json_text(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

/// Sends a stored result as it is, without parsing it.
pub(crate) fn stored_json(answer: StoredAnswer) -> Response {
    let (file, length) = match answer {
        StoredAnswer::Text(text) => return json_text(text),
        StoredAnswer::File(file, length) => (file, length),
    };
    let chunks = futures_util::stream::try_unfold(file, |file| async {
        let read = || -> io::Result<_> {
            let chunk = read_file_chunk(&file)?;
            Ok(chunk.map(|chunk| (chunk, file)))
        };
        tokio::task::spawn_blocking(read).await?
    });
    let headers = [
        (header::CONTENT_TYPE, "application/json".into()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    (headers, Body::from_stream(chunks)).into_response()
}

/// Deserializes the part of a request whose shape depends on the rest.
pub(crate) fn from_value<T: DeserializeOwned>(value: serde_json::Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let message = describe_error(&error.path().to_string(), error.inner());
        Error::invalid(message, "correct it")
    })
}

pub(crate) fn check_value_count(json: &[u8]) -> Result<(), Error> {
    if count_commas_outside_strings(json) > MAX_JSON_VALUES {
        return Err(too_large(&format!(
            "has more than {MAX_JSON_VALUES} values"
        )));
    }
    Ok(())
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let decoded = decode(bytes).map_err(|error| {
        Error::invalid(
            format!("the body is not valid JSON: {error}"),
            "send it as UTF-8",
        )
    })?;
    let text = match decoded.as_bytes().trim_ascii() {
        [] => b"{}",
        text @ [b'{', ..] => text,
        _ => {
            let remedy = "send one, as /openapi.json describes";
            let error = Error::invalid("the body is not a JSON object", remedy);
            return Err(error.caused_by(Cause::SchemaMismatch));
        }
    };
    check_value_count(text)?;
    let mut reader = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| invalid_json(&error.path().to_string(), error.inner()))?;
    reader.end().map_err(|error| invalid_json("", &error))?;
    Ok(value)
}

fn invalid_json(field: &str, error: &serde_json::Error) -> Error {
    let remedy = "correct or remove it; /openapi.json lists every field";
    Error::invalid(describe_error(field, error), remedy).caused_by(Cause::SchemaMismatch)
}

fn describe_error(field: &str, error: &serde_json::Error) -> String {
    let shorten = |text: &str| text.chars().take(MAX_QUOTED_CHARS).collect::<String>();
    let mut cause = shorten(&error.to_string());
    for (parsers, plain) in TYPE_NAMES {
        cause = cause.replace(parsers, plain);
    }
    if error.is_data() {
        visible(&format!("`{}`: {cause}", shorten(field)))
    } else {
        visible(&format!("the body is not valid JSON: {cause}"))
    }
}

fn count_commas_outside_strings(json: &[u8]) -> usize {
    let mut in_string = false;
    let mut is_escaped = false;
    let mut commas = 0;
    for byte in json {
        match byte {
            b'"' if !is_escaped => in_string = !in_string,
            b',' if !in_string => commas += 1,
            _ => {}
        }
        is_escaped = *byte == b'\\' && !is_escaped;
    }
    commas
}
