//! A sandbox's id in E2B's protocol.
//!
//! It is the hex digits of our own id, then as many of a signature. With a port before it, it fits a DNS label.
//! E2B's URLs for ports hold no other secret, so the id that logs and the console show must not be enough.

use shutfast_api::Error;

use crate::app::App;

const OWN_PREFIX: &str = "sbx_";
const HALF_LENGTH: usize = 24;

pub(super) fn e2b_id(app: &App, own_id: &str) -> Result<String, Error> {
    let key = app.service.callers().signing_key();
    let signature = key.sign(&format!("e2b-id {own_id}"))?;
    let digits = own_id.trim_start_matches(OWN_PREFIX);
    Ok(format!("{digits}{}", &signature[..HALF_LENGTH]))
}

/// Our own id, or `None` if this server never gave out `id`.
pub(super) fn own_id(app: &App, id: &str) -> Result<Option<String>, Error> {
    let Some(digits) = id.get(..HALF_LENGTH) else {
        return Ok(None);
    };
    let own_id = format!("{OWN_PREFIX}{digits}");
    Ok(is_same_secret(&e2b_id(app, &own_id)?, id).then_some(own_id))
}

/// Compares digests, so that the time taken says nothing of where the two differ.
pub(super) fn is_same_secret(one: &str, other: &str) -> bool {
    shutfast_store::digest(one) == shutfast_store::digest(other)
}
