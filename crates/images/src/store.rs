//! What the rest of shutfast can ask of the store.

use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_policy::{ImageName, TenantRegistries};

use crate::assembly::Assembly;
use crate::catalog::{Catalog, ListedImage, StoredImage};
use crate::collect::{self, Collected};
use crate::digest::ContentDigest;
use crate::import;
use crate::layout::{StoreLayout, store_failure};
use crate::limits::ImageLimits;
use crate::progress::LayerProgress;
use crate::pull;
use crate::reference::{digest_in_name, parse_name};

/// A user's images, or those of one tenant of that user's servers. Making this value touches no file.
#[derive(Clone, Debug)]
pub struct ImageStore {
    path: PathBuf,
    tenant: Option<String>,
    /// It is `None` only for the store's own user.
    registries: Option<TenantRegistries>,
    limits: ImageLimits,
}

impl ImageStore {
    pub fn of_user() -> Result<Self, Error> {
        let named = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from);
        let data_home = named
            .filter(|path| path.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/share")))
            .ok_or_else(|| {
                Error::invalid(
                    "there is no home folder to keep images in",
                    "set XDG_DATA_HOME",
                )
            })?;
        Ok(Self {
            path: data_home.join("shutfast/images"),
            tenant: None,
            registries: None,
            limits: ImageLimits::default(),
        })
    }

    /// The same store as one tenant sees it. What is added through this is named for that tenant alone.
    ///
    /// [`Self::find`] also finds the operator's images, so the caller must first check the name against the tenant's
    /// profile. A request's name is passed on in its full form, which is never an id.
    pub fn for_tenant(&self, tenant: &str) -> Self {
        Self {
            tenant: Some(tenant.to_owned()),
            registries: Some(TenantRegistries::default()),
            ..self.clone()
        }
    }

    /// Without this, a tenant pulls with no login and only from public addresses.
    pub fn with_registries(self, registries: TenantRegistries) -> Self {
        Self {
            registries: Some(registries),
            ..self
        }
    }

    pub fn with_limits(self, limits: ImageLimits) -> Self {
        Self { limits, ..self }
    }

    /// The folder that holds the images of the user and of every tenant. It may not exist yet.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where that folder is or would be made, with no link on the way.
    pub fn real_path(&self) -> Option<PathBuf> {
        self.path.ancestors().find_map(|existing| {
            let missing = self.path.strip_prefix(existing).ok()?;
            let mut real = existing.canonicalize().ok()?;
            real.extend(missing);
            Some(real)
        })
    }

    /// Finds an image by its name, or else by its id.
    pub fn find(&self, reference: &str) -> Result<Option<StoredImage>, Error> {
        let id = ContentDigest::parse_id(reference);
        let name = match id {
            Some(_) => None,
            None => Some(parse_name(reference)?),
        };
        let catalogs = self.visible_catalogs()?;
        if let Some(name) = name {
            for catalog in &catalogs {
                if let Some(image) = catalog.find_name(&name)? {
                    return Ok(Some(image));
                }
            }
        }
        for catalog in &catalogs {
            if let Some(id) = catalog.complete_id(reference)? {
                return catalog.lease(&id, &id.to_string());
            }
        }
        Ok(None)
    }

    /// Finds again an image that [`Self::find`] gave, wherever its name has moved since.
    ///
    /// This finds any image of the operator's, so the id must come from shutfast's own records, never from a request.
    pub fn find_by_id(&self, id: &str) -> Result<Option<StoredImage>, Error> {
        let Some(digest) = ContentDigest::parse_id(id) else {
            return Ok(None);
        };
        for catalog in self.visible_catalogs()? {
            if let Some(image) = catalog.lease(&digest, id)? {
                return Ok(Some(image));
            }
        }
        Ok(None)
    }

    /// Undoes [`StoredImage::pin`]. It is no error if the holder has no pin.
    pub fn unpin(&self, holder: &str) -> Result<(), Error> {
        match StoreLayout::open(&self.path)? {
            Some(layout) => layout.unpin(holder),
            None => Ok(()),
        }
    }

    /// Asks the registry for the image, and fetches the layers that are new. It blocks, so no asynchronous task
    /// may call it.
    pub fn pull(
        &self,
        reference: &str,
        progress: &mut dyn FnMut(LayerProgress),
    ) -> Result<StoredImage, Error> {
        let name = parse_name(reference)?;
        let pulled = pull::pull(
            self.registries.as_ref(),
            self.assembly(name.clone(), progress)?,
        );
        let image = pulled.map_err(|error| Error {
            message: format!("{} could not be pulled: {}", name.familiar(), error.message),
            ..error
        })?;
        self.collect()?;
        Ok(image)
    }

    /// Stores a root tar, an OCI layout or the output of `docker save`. The file `-` is standard input.
    pub fn import(
        &self,
        file: &Path,
        reference: &str,
        progress: &mut dyn FnMut(LayerProgress),
    ) -> Result<StoredImage, Error> {
        let name = parse_name(reference)?;
        if digest_in_name(&name).is_some() {
            return Err(Error::invalid(
                format!(
                    "{} has a digest, which only a registry can give",
                    quoted(reference)
                ),
                "name the image NAME or NAME:TAG",
            ));
        }
        let image = import::import(file, self.assembly(name, progress)?)?;
        self.collect()?;
        Ok(image)
    }

    pub fn list(&self) -> Result<Vec<ListedImage>, Error> {
        match self.visible_catalogs()?.first() {
            Some(own) => own.list(),
            None => Ok(Vec::new()),
        }
    }

    /// Removes a name, or every name of an id, and returns the image's id. [`Self::collect`] then frees its files,
    /// unless it has another name, a lease or a pin.
    pub fn remove(&self, reference: &str, drops_pins: bool) -> Result<String, Error> {
        let removed = match self.visible_catalogs()?.first() {
            Some(own) => own.remove(reference, drops_pins)?,
            None => None,
        };
        let id = removed.ok_or_else(|| {
            Error::new(
                Code::NotFound,
                format!("the store has no image {}", quoted(reference)),
                "see `shutfast image list`",
            )
        })?;
        Ok(id.to_string())
    }

    /// Removes the images and layers that nothing needs, and what an interrupted pull left, for every tenant.
    pub fn collect(&self) -> Result<Collected, Error> {
        match StoreLayout::open(&self.path)? {
            Some(layout) => collect::collect(&layout).map_err(store_failure(&self.path)),
            None => Ok(Collected::default()),
        }
    }

    /// The first is the user's or tenant's own. There are none if there is no store.
    fn visible_catalogs(&self) -> Result<Vec<Catalog>, Error> {
        let Some(layout) = StoreLayout::open(&self.path)? else {
            return Ok(Vec::new());
        };
        let mut catalogs = vec![Catalog::of(&layout, self.tenant.as_deref())];
        if self.tenant.is_some() {
            catalogs.push(Catalog::of(&layout, None));
        }
        Ok(catalogs)
    }

    fn assembly<'a>(
        &self,
        name: ImageName,
        progress: &'a mut dyn FnMut(LayerProgress),
    ) -> Result<Assembly<'a>, Error> {
        let layout = StoreLayout::create(&self.path)?;
        Ok(Assembly {
            catalog: Catalog::of(&layout, self.tenant.as_deref()),
            name,
            limits: self.limits,
            storage: self
                .registries
                .as_ref()
                .map(|registries| registries.storage),
            progress,
        })
    }
}
