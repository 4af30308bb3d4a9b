//! HTTP and WebSockets to the ports of sandboxes.
//!
//! `new_url` gives a port an origin of its own, and `table` keeps those. `entry` authenticates a request to one, as
//! E2B's module does for its hosts. `forward` then carries the request, as `headers` has changed it.

mod entry;
mod forward;
mod headers;
mod new_url;
pub(crate) mod table;

pub(crate) use self::entry::{answer_at_url, no_such_url};
pub(crate) use self::forward::{PortVisit, answer_visit};
pub(crate) use self::headers::PublicAddress;
pub(crate) use self::new_url::url_for_port;
