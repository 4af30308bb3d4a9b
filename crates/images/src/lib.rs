//! The image store.
//!
//! `import` and `pull` each find an image's config and layers, and give them to `assembly`. That checks their
//! digests, has each layer unpacked in a `staging` folder by a confined job (`unpack`), and only then names the
//! image in a `catalog`. `layout` says where everything is kept, and `collect` removes what nothing needs.

mod archive;
mod assembly;
mod catalog;
mod collect;
mod compression;
mod digest;
mod import;
mod layout;
mod limits;
mod logins;
mod manifest;
mod progress;
mod pull;
mod quota;
mod reference;
mod registry;
mod staging;
mod store;
mod transport;
mod unpack;

pub use catalog::{ListedImage, StoredImage};
pub use collect::Collected;
pub use limits::ImageLimits;
pub use progress::{LayerProgress, LayerStep};
pub use store::ImageStore;
pub use unpack::UnpackLayer;
