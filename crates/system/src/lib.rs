//! Chooses what a sandbox sees of the host's installed system, beyond `/usr`.
//!
//! Programs need their files in `/etc`, but anyone may have put a password in one of them. So a file is shown
//! only if it is what a package shipped (`packages`), or if `rules` names it and `filters` has left in it only
//! what its format is for. `selection` does that for `/etc`, and `opt` for the programs in `/opt`.
//!
//! Choosing is too slow for each launch. `copy` keeps the result in the user's private folder until one of its
//! sources changes (`watch`), and `view` turns it into the plain data from which the launcher builds a root.
//!
//! A sandbox in an image sees none of that, and gets only `image_files`.

mod always_shown;
mod copy;
mod filters;
mod host_files;
pub mod image_files;
pub mod locale;
mod opt;
mod own_files;
mod packages;
pub mod private_folder;
mod rules;
pub mod search_path;
mod selection;
mod view;
mod watch;
mod xml;

pub use always_shown::is_system_path;
pub use copy::CopyLock;
pub use own_files::{git_identity, user_files};
pub use view::{CHECK_INTERVAL, SystemView, may_show};
pub use watch::WatchList;
