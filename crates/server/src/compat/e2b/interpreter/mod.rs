//! The routes of E2B's code interpreter.

use crate::compat::protocol::CompatRouter;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
}
