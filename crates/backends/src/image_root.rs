//! A stored image as the root of a `native` sandbox: its layers, its environment, and what to report of it.

use std::path::{Path, PathBuf};

use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{Error, Guarantee};
use shutfast_images::{ImageStore, StoredImage};
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::{Overlay, PRIVATE_BIN, ResolvedGrants};
use shutfast_layers::UpperLayer;
use shutfast_system::SystemView;
use shutfast_system::image_files::{self, ImageNetwork};

use crate::backend::HostContext;
use crate::grant_access::GrantAccess;
use crate::layered;
use crate::scratch_layer::{self, ScratchLayer};
use crate::spec::{Root, SandboxSpec, Workspace};

/// Docker's, for an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The guest makes it if the image lacks it.
pub(crate) const ROOTS_HOME: &str = "/root";
/// The folder of the store that holds the upper layers which are thrown away.
const SCRATCH_LAYERS: &str = "running";

pub(crate) const CAVEATS: [&str; 2] = [
    "code is root only of the sandbox's user namespace, which has one user. It keeps CAP_DAC_OVERRIDE there, so \
     permission bits do not hold for that user's files, in grants too; read-only, hidden and protected paths hold",
    "a change of a file's owner or of a process's user or groups seems to succeed and changes nothing, and \
     setuid and setgid bits are left off new files and the image's",
];

/// It keeps the image in the store, and its throw-away layer on the disk, until it is dropped.
pub(crate) struct ImageRoot {
    pub overlay: Overlay,
    pub upper: UpperLayer,
    /// The image's working folder, where that takes the workspace's place.
    pub working_folder: Option<PathBuf>,
    lower: Vec<PathBuf>,
    image: StoredImage,
    _scratch: Option<ScratchLayer>,
}

impl ImageRoot {
    /// Returns `None` for a sandbox on the host's system.
    pub fn ready(
        host: &HostContext,
        spec: &SandboxSpec,
        grants: &ResolvedGrants,
        access: GrantAccess,
    ) -> Result<Option<Self>, Error> {
        let Root::Image(reference) = spec.root else {
            return Ok(None);
        };
        require_landlock()?;
        let store = host.image_store(spec)?;
        let image = match spec.stored_image {
            Some(image) => image.clone(),
            None => store.find(reference)?.ok_or_else(|| missing(reference))?,
        };
        let store = store
            .path()
            .canonicalize()
            .context("find the image store")?;
        layered::check_not_granted(&store, grants)?;
        let (upper, saved, scratch) = match spec.root_layers {
            Some(layers) => (layers.upper.clone(), &layers.lower[..], None),
            None => {
                let made = ScratchLayer::make(&store.join(SCRATCH_LAYERS));
                let made = made.context("make a layer for the image's root")?;
                (made.layer.clone(), &[][..], Some(made))
            }
        };
        layered::ready_upper(&upper)?;
        let mut overlay = layered::overlay(&[saved, &image.layers], &upper, grants, access)?;
        // The sandbox's own folders and files are the root of the moment.
        overlay.lower.insert(0, "/".into());
        overlay.volatile = scratch.is_some() || spec.volatile_layers;
        Ok(Some(Self {
            overlay,
            upper,
            working_folder: working_folder(spec, &image),
            lower: [saved, &image.layers].concat(),
            image,
            _scratch: scratch,
        }))
    }

    pub fn system_view(&self, spec: &SandboxSpec) -> std::io::Result<SystemView> {
        let network = if !spec.policy.requires(Guarantee::Network) {
            ImageNetwork::Host
        } else if spec.policy.network.allow.is_empty() {
            ImageNetwork::None
        } else {
            ImageNetwork::Proxy
        };
        image_files::entries(&self.lower, self.search_path(), network).map(SystemView::of_entries)
    }

    /// A later variable replaces an earlier one of its name.
    pub fn environment(&self) -> Vec<(String, String)> {
        // The image's user has its packages and settings in its own home.
        let user = self.image.user.as_deref();
        let home = user.and_then(|user| image_files::home_of(&self.lower, user));
        let home = home.as_deref().unwrap_or(ROOTS_HOME);
        let defaults = [("HOME", home), ("USER", "root"), ("LOGNAME", "root")];
        let mut env = Vec::from(defaults.map(|(name, value)| (name.into(), value.into())));
        // A proxy that was set when the image was built cannot be reached.
        let is_usable =
            |(name, _): &&(String, String)| !name.to_ascii_lowercase().ends_with("_proxy");
        env.extend(self.image.env.iter().filter(is_usable).cloned());
        env.push((
            "PATH".into(),
            format!("{}:{PRIVATE_BIN}", self.search_path()),
        ));
        env
    }

    fn search_path(&self) -> &str {
        let set = self.image.env.iter().rfind(|(name, _)| name == "PATH");
        set.map_or(DEFAULT_PATH, |(_, value)| value)
    }
}

/// Removes the roots that a killed shutfast left in the store.
pub fn remove_abandoned_roots(store: &ImageStore) -> Result<(), Error> {
    let parent = store.path().join(SCRATCH_LAYERS);
    if !parent.is_dir() {
        return Ok(());
    }
    scratch_layer::remove_abandoned(&parent).context("remove the roots of killed runs")
}

/// Whether the account's home is a folder of the image's root, which then lasts as long as the workspace does.
/// A mount there would hide what the image has in it.
pub(crate) fn holds_home(spec: &SandboxSpec) -> bool {
    spec.root_layers.is_some() && spec.policy.workspace.is_none()
}

/// A granted workspace wins. So does a server's, if files outside it would not last as long as it does.
fn working_folder(spec: &SandboxSpec, image: &StoredImage) -> Option<PathBuf> {
    if let Some(account) = spec.account {
        return holds_home(spec).then(|| account.home());
    }
    let lasts_as_long = spec.workspace == Workspace::Scratch || spec.root_layers.is_some();
    let folder = Path::new(image.working_dir.as_ref()?);
    let applies = spec.policy.workspace.is_none() && lasts_as_long && folder.parent().is_some();
    applies.then(|| folder.to_owned())
}

/// With the host's system, the guest starts programs through a shell that no workload can replace. In an image
/// there is none, so only Landlock keeps a link to /proc/self/exe from leading to shutfast's own binary.
pub(crate) fn require_landlock() -> Result<(), Error> {
    let abi = shutfast_sys::landlock::abi_version().context("ask for Landlock's version")?;
    abi.map(drop).ok_or_else(|| {
        Error::unavailable(
            "an image on `native` needs Landlock, which this kernel lacks",
            "add `landlock` to the kernel's `lsm=` list, or use a container engine",
        )
    })
}

fn missing(reference: &str) -> Error {
    Error::unavailable(
        format_args!("the store has no image {}", quoted(reference)),
        format!("run `shutfast image pull {}`", shell_word(reference)),
    )
}
