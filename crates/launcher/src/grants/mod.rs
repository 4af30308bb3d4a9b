//! From the paths that an operator names (`resolve`) to the mounts and links that show them inside (`layout`).

mod grant;
mod layout;
mod resolve;

pub use grant::Grant;
pub(crate) use grant::open_without_links;
pub use layout::MountTree;
pub use resolve::ResolvedGrants;
