//! E2B's templates, which are what a sandbox is made from.

mod resolve;

pub(super) use self::resolve::resolve_template;
use crate::compat::protocol::CompatRouter;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
}
