//! What the back ends that use containers share.

pub(crate) use shutfast_jail::container::{Canary, Found, OWN_FOLDER, Wanted};
