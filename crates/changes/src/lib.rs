//! What a run changed in a workspace under review.
//!
//! A sandbox under review writes to an overlay's upper layer, or to a copy of the folder. Both are called the
//! *work* here, and the folder itself is the *host's*. A [`ChangeSet`] keeps the work, with an inventory of the
//! host's folder as it was at the start. Four confined jobs use them:
//!
//! | Module | Its job |
//! |---|---|
//! | `prepare` | Takes the inventory, and copies what an overlay cannot show or change |
//! | `collect` | Compares the work with the inventory, which gives the changes |
//! | `render` | Shows the changes, as a `patch` or for a `terminal` |
//! | `apply` | Makes them in the host's folder. It can be run again after a crash |

mod apply;
mod change;
mod collect;
mod conflicts;
mod digest;
mod errors;
mod inventory;
mod opening;
mod outcome;
mod patch;
mod prepare;
mod render;
mod set;
mod side;
mod store;
mod summary;
mod terminal;

pub use apply::ApplyJob;
pub use collect::CollectJob;
pub use opening::{Review, check_policy, set_server_state};
pub use prepare::PrepareJob;
pub use render::{DiffStyle, RenderJob};
pub use set::{ChangeSet, SetStatus};
pub use summary::{counts, withheld_note};
