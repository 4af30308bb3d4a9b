//! Parses a client's message, or makes the JSON-RPC error that answers it.

use rmcp::model::{ClientJsonRpcMessage, ErrorCode, RequestId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use shutfast_api::Size;

pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(super) enum ClientMessage {
    Valid(Box<ClientJsonRpcMessage>),
    /// A response, or a notification that cannot be understood. Answering either could start an endless exchange.
    Ignored,
    /// Holds the error to send back.
    Invalid(Value),
}

pub(super) fn parse(bytes: &[u8]) -> ClientMessage {
    let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
    if bytes.len() > MAX_MESSAGE_BYTES {
        let cause = format!("the message is over {}", Size(MAX_MESSAGE_BYTES as u64));
        return invalid(find_id(bytes), ErrorCode::INVALID_REQUEST, &cause);
    }
    let value: Value = match serde_json::from_slice(bytes) {
        Ok(value) => value,
        Err(error) => {
            let cause = format!("the message is not valid JSON: {error}");
            return invalid(find_id(bytes), ErrorCode::PARSE_ERROR, &cause);
        }
    };
    let has = |key| value.get(key).is_some();
    if !has("method") && (has("result") || has("error")) {
        return ClientMessage::Ignored;
    }
    let id = RequestId::deserialize(&value["id"]).ok();
    let fault = if !value.is_object() {
        Some("a message must be one JSON object, and batches are not supported")
    } else if value["jsonrpc"] != "2.0" {
        Some("`jsonrpc` must be \"2.0\"")
    } else if !value["method"].is_string() {
        Some("`method` must be a string")
    } else if has("id") && id.is_none() {
        Some("`id` must be a string or an integer")
    } else {
        None
    };
    if let Some(fault) = fault {
        return invalid(id, ErrorCode::INVALID_REQUEST, fault);
    }
    match (serde_json::from_value(value), id) {
        (Ok(message @ ClientJsonRpcMessage::Request(_)), _) | (Ok(message), None) => {
            ClientMessage::Valid(Box::new(message))
        }
        (Err(_), None) => ClientMessage::Ignored,
        (_, id) => invalid(
            id,
            ErrorCode::INVALID_PARAMS,
            "`params` do not fit the method",
        ),
    }
}

/// Finds the id of a request that is too large, too deep or not Unicode, so that its client is not left waiting.
fn find_id(bytes: &[u8]) -> Option<RequestId> {
    #[derive(Deserialize)]
    struct RequestHead {
        id: RequestId,
        #[serde(rename = "method")]
        _method: IgnoredAny,
    }
    let head: RequestHead = serde_json::from_slice(bytes).ok()?;
    Some(head.id)
}

fn invalid(id: Option<RequestId>, code: ErrorCode, cause: &str) -> ClientMessage {
    let error = json!({ "code": code, "message": cause });
    ClientMessage::Invalid(json!({ "jsonrpc": "2.0", "id": id, "error": error }))
}
