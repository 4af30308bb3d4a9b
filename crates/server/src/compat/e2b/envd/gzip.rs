//! A request's body that is sent with `Content-Encoding: gzip`.

use std::io::{self, Write};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use flate2::write::MultiGzDecoder;
use futures_util::stream::try_unfold;
use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::body::next_chunk;
use crate::compat::e2b::credentials::header_text;
use crate::compat::e2b::errors::unsupported;

/// Input grows about a thousand times at the most, so this bounds what is held at once.
const STEP_BYTES: usize = 256;
const PIECE_BYTES: usize = 64 << 10;

/// The request, with a body that is decoded as it is read.
pub(super) fn decoded(request: Request) -> Result<Request, Error> {
    let encoding = header_text(request.headers(), "content-encoding").unwrap_or_default();
    match &*encoding.to_ascii_lowercase() {
        "" | "identity" => Ok(request),
        "gzip" => Ok(request.map(|body| {
            let decoder = Some(MultiGzDecoder::new(Vec::new()));
            let state = GzipBody {
                body,
                undecoded: Bytes::new(),
                decoder,
            };
            Body::from_stream(try_unfold(state, |mut state| async move {
                Ok::<_, Error>(state.next_piece().await?.map(|piece| (piece, state)))
            }))
        })),
        other => Err(unsupported(
            &format!("the encoding {}", quoted(other)),
            "use gzip, or none",
        )),
    }
}

struct GzipBody {
    body: Body,
    undecoded: Bytes,
    /// `None` after the end.
    decoder: Option<MultiGzDecoder<Vec<u8>>>,
}

impl GzipBody {
    async fn next_piece(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(None);
        };
        while decoder.get_ref().len() < PIECE_BYTES {
            if self.undecoded.is_empty() {
                let Some(chunk) = next_chunk(&mut self.body).await? else {
                    // This checks the length and the checksum, so a part cannot pass for the whole.
                    let last = self.decoder.take().map(MultiGzDecoder::finish);
                    return last.transpose().map_err(damaged);
                };
                self.undecoded = chunk;
            }
            let step = self
                .undecoded
                .split_to(self.undecoded.len().min(STEP_BYTES));
            decoder.write_all(&step).map_err(damaged)?;
        }
        Ok(Some(std::mem::take(decoder.get_mut())))
    }
}

fn damaged(error: io::Error) -> Error {
    Error::invalid(
        format!("the body is not whole gzip data: {error}"),
        "send it again",
    )
}
