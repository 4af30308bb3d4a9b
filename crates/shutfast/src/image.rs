//! `shutfast image`: pulling, importing, listing and removing the images that `native` runs.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand, ValueHint};
use shutfast_api::text::rounded_bytes;
use shutfast_api::{BackendName, Error, Size};
use shutfast_backends::{Backends, SandboxSpec};
use shutfast_images::{
    ImageLimits, ImageStore, LayerProgress, LayerStep, ListedImage, StoredImage,
};
use shutfast_policy::{ImageName, Policy, check_tenant};

use crate::output::{self, print_line};
use crate::table::print_table;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const BAR_WIDTH: u64 = 20;

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Fetch an image from its registry, with the logins that Docker or Podman has stored
    Pull {
        /// Such as python:3.13-slim, or ghcr.io/acme/tools@sha256:...
        #[arg(value_name = "REF")]
        reference: String,
        /// A server's config file. A tenant's pull has only the login and hosts that this gives it
        #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "tenant")]
        config: Option<PathBuf>,
        #[command(flatten)]
        options: StoringFlags,
    },
    /// Store a root tar, an OCI layout or the output of `docker save`
    Import {
        /// A tar, plain or compressed with gzip or zstd; a layout's folder; or `-` for standard input
        #[arg(value_hint = ValueHint::AnyPath)]
        file: PathBuf,
        /// The name to give it
        #[arg(value_name = "REF")]
        reference: String,
        #[command(flatten)]
        options: StoringFlags,
    },
    /// List the stored images
    #[command(alias = "ls")]
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        owner: ImageOwnerFlag,
    },
    /// Remove a name, and the image's files once nothing uses them
    #[command(alias = "rm")]
    Remove {
        /// A name, or an id from the list
        #[arg(value_name = "REF")]
        reference: String,
        /// Remove it even if stopped sandboxes or snapshots need it. They cannot start again
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        owner: ImageOwnerFlag,
    },
    /// Free the files that no name, sandbox or snapshot needs
    Collect,
}

#[derive(Args)]
pub struct ImageOwnerFlag {
    /// Use the images of this tenant of your servers, not your own
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
}

#[derive(Args)]
pub struct StoringFlags {
    /// The most that the image may unpack to [default: 64G]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// The most files, folders and links that it may have [default: 2000000]
    #[arg(long, value_name = "N")]
    max_files: Option<u64>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    owner: ImageOwnerFlag,
}

impl ImageOwnerFlag {
    fn store(&self) -> Result<ImageStore, Error> {
        let store = ImageStore::of_user()?;
        let Some(tenant) = &self.tenant else {
            return Ok(store);
        };
        check_tenant(tenant)?;
        Ok(store.for_tenant(tenant))
    }
}

impl StoringFlags {
    fn store(&self) -> Result<ImageStore, Error> {
        let defaults = ImageLimits::default();
        Ok(self.owner.store()?.with_limits(ImageLimits {
            bytes: self.max_size.map_or(defaults.bytes, |size| size.0),
            entries: self.max_files.unwrap_or(defaults.entries),
        }))
    }

    fn progress(&self) -> impl FnMut(LayerProgress) + use<> {
        let mut display = (!self.quiet).then(ProgressDisplay::default);
        move |progress| {
            if let Some(display) = &mut display {
                display.show(progress);
            }
        }
    }
}

pub fn image(command: ImageCommand) -> Result<u8, Error> {
    match command {
        ImageCommand::Pull {
            reference,
            config,
            options,
        } => {
            let mut store = options.store()?;
            if let (Some(file), Some(tenant)) = (config, &options.owner.tenant) {
                let (config, _) = shutfast_runtime::load_config(&file)?;
                let tenant = config.tenant(tenant);
                let mut registries = tenant.registries.clone();
                for (name, policy) in config.profiles() {
                    if tenant.profiles.iter().any(|own| own == name) {
                        registries = registries.with_hosts_of(policy);
                    }
                }
                store = store.with_registries(registries);
            }
            let image = store.pull(&reference, &mut options.progress())?;
            print_stored(&image)?;
        }
        ImageCommand::Import {
            file,
            reference,
            options,
        } => {
            let image = options
                .store()?
                .import(&file, &reference, &mut options.progress())?;
            print_stored(&image)?;
        }
        ImageCommand::List { json, owner } => {
            let images = owner.store()?.list()?;
            if json {
                images.iter().try_for_each(output::print_json)?;
            } else {
                let rows: Vec<_> = images.iter().map(row).collect();
                print_table(["NAME", "ID", "SIZE", "LAYERS", "STORED"], &rows)?;
            }
        }
        ImageCommand::Remove {
            reference,
            force,
            owner,
        } => remove(&owner.store()?, &reference, force)?,
        ImageCommand::Collect => {
            let store = ImageStore::of_user()?;
            let collected = store.collect()?;
            shutfast_backends::remove_abandoned_roots(&store)?;
            print_line(&format!(
                "images removed: {}; layers removed: {}",
                collected.images, collected.layers
            ))?;
        }
    }
    Ok(0)
}

/// Names `native` as the policy's back end, if `auto` takes that for its image.
pub fn choose_backend(backends: &Backends, policy: &mut Policy) -> Result<(), Error> {
    if policy.image.is_some()
        && backends.choose_for_image(&SandboxSpec::new(policy))? == BackendName::Native
    {
        policy.backend = BackendName::Native;
    }
    Ok(())
}

/// Pulls the policy's image if `native` lacks it. An engine does so by itself.
pub fn pull_if_missing(backends: &Backends, policy: &Policy) -> Result<(), Error> {
    let (BackendName::Native, Some(name)) = (policy.backend, &policy.image) else {
        return Ok(());
    };
    let mut display = None;
    let mut show = |progress| {
        let begin = || {
            output::say(&format!("pulling {}", familiar(name)));
            ProgressDisplay::default()
        };
        display.get_or_insert_with(begin).show(progress);
    };
    let spec = SandboxSpec::new(policy);
    backends.fetch_image(&spec, policy.backend, &Default::default(), &mut show)
}

fn remove(store: &ImageStore, reference: &str, force: bool) -> Result<(), Error> {
    let id = store.remove(reference, force)?;
    store.collect()?;
    let remaining = store.list()?.into_iter().find(|image| image.id == id);
    let kept_for = match remaining {
        None => return print_line(&format!("{reference} is removed")),
        Some(ListedImage {
            reference: Some(name),
            ..
        }) => familiar(&name),
        Some(image) if image.pinned_by.is_empty() => "a running sandbox".to_owned(),
        Some(image) => image.pinned_by.join(", "),
    };
    print_line(&format!(
        "{reference} is removed, but its files are kept for {kept_for}"
    ))
}

fn print_stored(image: &StoredImage) -> Result<(), Error> {
    print_line(&format!("{} is {}", familiar(&image.reference), image.id))
}

fn familiar(name: &str) -> String {
    name.parse::<ImageName>()
        .map_or_else(|_| name.to_owned(), |name| name.familiar())
}

fn row(image: &ListedImage) -> [String; 5] {
    [
        image
            .reference
            .as_deref()
            .map_or_else(|| "-".to_owned(), familiar),
        image
            .id
            .trim_start_matches("sha256:")
            .chars()
            .take(12)
            .collect(),
        rounded_bytes(image.size_bytes),
        image.layers.to_string(),
        image.stored_at.to_string(),
    ]
}

/// Gives each layer a line on standard error. On a terminal, the line is redrawn as the layer arrives.
#[derive(Default)]
pub struct ProgressDisplay {
    /// When the unfinished line was last drawn.
    drawn: Option<Instant>,
}

impl ProgressDisplay {
    pub fn show(&mut self, progress: LayerProgress) {
        let LayerProgress {
            number,
            count,
            bytes,
            step,
        } = progress;
        let layer = format!("layer {number} of {count} ({})", rounded_bytes(bytes));
        match step {
            LayerStep::AlreadyStored => output::say(&format!("{layer}: already stored")),
            LayerStep::Unpacked => {
                self.erase();
                output::say(&format!("{layer}: done"));
            }
            LayerStep::Unpacking => self.draw(&format!("{layer}: unpacking")),
            LayerStep::Fetching { received } => {
                if self
                    .drawn
                    .is_none_or(|drawn| drawn.elapsed() >= REDRAW_INTERVAL)
                {
                    let bar = "#".repeat((received * BAR_WIDTH / bytes.max(1)) as usize);
                    let width = BAR_WIDTH as usize;
                    self.draw(&format!(
                        "{layer}: [{bar:<width$}] {}",
                        rounded_bytes(received)
                    ));
                }
            }
        }
    }

    fn draw(&mut self, text: &str) {
        if io::stderr().is_terminal() {
            // Progress that cannot be shown is no reason to stop.
            drop(write!(io::stderr(), "\rshutfast: {text}\x1b[K"));
            self.drawn = Some(Instant::now());
        }
    }

    fn erase(&mut self) {
        if self.drawn.take().is_some() {
            drop(write!(io::stderr(), "\r\x1b[K"));
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.erase();
    }
}
