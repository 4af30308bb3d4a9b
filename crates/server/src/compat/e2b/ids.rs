//! A sandbox's id in E2B's protocol.
//!
//! It is the hex digits of our own id, then as many of a signature. With a port before it, it fits a DNS label.
//! A public port's URL holds no other secret, so the id that logs and the console show must not be enough.
//!
//! Only a request with no token has its signature checked. So the ids that programs have stored still name their
//! sandboxes after the signing key is replaced.

use shutfast_api::Error;

use crate::app::App;

const OWN_PREFIX: &str = "sbx_";
const HALF_LENGTH: usize = 24;

/// The signature also covers whether the sandbox was created with public ports, which thus outlasts its record.
pub(super) fn e2b_id(app: &App, own_id: &str, is_public: bool) -> Result<String, Error> {
    let key = app.service.callers().signing_key();
    let kind = if is_public { "public" } else { "private" };
    let signature = key.sign(&format!("e2b-id {kind} {own_id}"))?;
    let digits = own_id.trim_start_matches(OWN_PREFIX);
    Ok(format!("{digits}{}", &signature[..HALF_LENGTH]))
}

/// Our own id, or `None` if `id` is malformed. It proves nothing of the caller.
pub(super) fn own_id(id: &str) -> Option<String> {
    let is_well_formed = id.len() == 2 * HALF_LENGTH && id.bytes().all(|it| it.is_ascii_hexdigit());
    is_well_formed.then(|| format!("{OWN_PREFIX}{}", &id[..HALF_LENGTH]))
}

/// Compares digests, so that the time taken says nothing of where the two differ.
pub(super) fn is_same_secret(one: &str, other: &str) -> bool {
    shutfast_store::digest(one) == shutfast_store::digest(other)
}
