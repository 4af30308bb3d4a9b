//! One page of a list, as E2B's clients ask for it.

use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use shutfast_api::{Error, Time};

use crate::error::internal_error;
use crate::json::Json;
use crate::query::Query;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

/// Orders a list by age. `nextToken` is one of these, so it keeps its place when its item has gone.
pub(super) fn sort_key(created: Time, id: &str) -> String {
    format!("{:015}{id}", created.0)
}

/// Answers with the newest items first, unless the query asks otherwise. Each item comes with its sort key.
pub(super) fn page<T>(
    mut items: Vec<(String, T)>,
    query: &Query,
    describe: impl Fn(&T) -> Value,
) -> Result<Response, Error> {
    let limit = query
        .value("limit")?
        .unwrap_or(DEFAULT_LIMIT)
        .clamp(1, MAX_LIMIT);
    let is_ascending = match query.value::<String>("order")?.as_deref() {
        None | Some("desc") => false,
        Some("asc") => true,
        Some(_) => {
            return Err(Error::invalid(
                "`order` is neither asc nor desc",
                "correct it",
            ));
        }
    };
    let order = |one: &String, other: &String| {
        if is_ascending {
            one.cmp(other)
        } else {
            other.cmp(one)
        }
    };
    if let Some(last_seen) = query
        .value::<String>("nextToken")?
        .filter(|token| !token.is_empty())
    {
        items.retain(|(key, _)| order(key, &last_seen).is_gt());
    }
    items.sort_by(|(one, _), (other, _)| order(one, other));
    let shown: Vec<_> = items
        .iter()
        .take(limit)
        .map(|(_, item)| describe(item))
        .collect();
    let mut response = Json(shown).into_response();
    if items.len() > limit {
        let token = HeaderValue::from_str(&items[limit - 1].0).map_err(|_| internal_error())?;
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}
