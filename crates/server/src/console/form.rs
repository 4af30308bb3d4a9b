//! Reading a submitted HTML form.

use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::Uri;
use shutfast_api::{Code, Error};

use crate::body::next_chunk;
use crate::query::Query;

const MAX_FORM_BYTES: usize = 16 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(10);

/// A form is encoded as a query string is, so it is parsed as the query of a URI.
pub(super) async fn read_form(mut body: Body) -> Result<Query, Error> {
    let started = Instant::now();
    let mut uri = b"/?".to_vec();
    while let Some(chunk) = next_chunk(&mut body).await? {
        uri.extend(chunk);
        if uri.len() > MAX_FORM_BYTES || started.elapsed() > FORM_TIMEOUT {
            return Err(Error::new(
                Code::TooLarge,
                "the form is over 16K, or too slow",
                "type less",
            ));
        }
    }
    let uri =
        Uri::try_from(uri).map_err(|_| Error::invalid("that is not a form", "reload the page"))?;
    Ok(Query::of(&uri))
}
