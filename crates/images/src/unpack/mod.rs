//! The confined job that unpacks one layer. It can read the archive and the lower layers, and write one folder.

mod files;
mod writer;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shutfast_api::text::{quoted, spelt_out};
use shutfast_api::{Code, Error};
use shutfast_layers::job::{Job, JobAccess, run_confined};

use crate::archive::TarReader;
use crate::compression::{BUFFER_BYTES, decompressed};
use crate::digest::{ContentDigest, DigestReader};
use crate::limits::ImageWeight;
use crate::quota::LayerAllowance;
use writer::LayerWriter;

#[derive(Serialize, Deserialize)]
pub struct UnpackLayer {
    archive: OsString,
    target: OsString,
    /// The topmost is first.
    lower: Vec<OsString>,
    allowance: LayerAllowance,
}

#[derive(Serialize, Deserialize)]
pub struct UnpackedLayer {
    pub(crate) diff_id: ContentDigest,
    pub(crate) weight: ImageWeight,
}

impl UnpackLayer {
    /// The lowest of `lower` is first.
    pub(crate) fn new(
        archive: &Path,
        target: &Path,
        lower: &[PathBuf],
        allowance: LayerAllowance,
    ) -> Self {
        Self {
            archive: archive.into(),
            target: target.into(),
            lower: lower.iter().rev().map(OsString::from).collect(),
            allowance,
        }
    }

    pub(crate) fn run_confined(&self) -> Result<UnpackedLayer, Error> {
        let access = JobAccess::default().read(&self.archive).write(&self.target);
        run_confined(self, &self.lower.iter().fold(access, JobAccess::read))
    }

    fn unpack(&self, archive: &mut impl Read) -> Result<ImageWeight, Error> {
        let whole = |error| refusal(error, "");
        let mut writer =
            LayerWriter::open(&self.target, &self.lower, self.allowance).map_err(whole)?;
        let mut reader = TarReader::new(BufReader::with_capacity(BUFFER_BYTES, &mut *archive));
        while let Some(entry) = reader.next_entry().map_err(whole)? {
            writer.add(&entry, &mut reader).map_err(|error| {
                refusal(error, &format!("at {}, ", quoted(&spelt_out(&entry.path))))
            })?;
        }
        // The digest covers the padding after the last entry too.
        io::copy(archive, &mut io::sink()).map_err(whole)?;
        writer.finish().map_err(whole)
    }
}

impl Job for UnpackLayer {
    const NAME: &str = "unpack";
    type Output = UnpackedLayer;

    fn run(self) -> Result<UnpackedLayer, Error> {
        let source = File::open(&self.archive).and_then(decompressed);
        let source = source.map_err(|error| refusal(error, ""))?;
        let max_bytes = self.allowance.limits.archive_bytes();
        let mut archive = DigestReader::new(source.take(max_bytes));
        let unpacked = self.unpack(&mut archive);
        if archive.bytes == max_bytes {
            return Err(self.allowance.limits.too_many_bytes());
        }
        Ok(UnpackedLayer {
            weight: unpacked?,
            diff_id: archive.finish(),
        })
    }
}

/// A limit's own error travels inside an `io::Error`.
fn refusal(error: io::Error, place: &str) -> Error {
    match error.downcast::<Error>() {
        Ok(error) => error,
        Err(error) if error.raw_os_error().is_some() => Error::new(
            Code::Internal,
            format!("{place}it could not be written: {error}"),
            "check that the store's disk has space and can hold a Linux system, or set XDG_DATA_HOME to one that can",
        ),
        Err(error) => Error::invalid(
            format!("{place}{error}"),
            "build the image again, or get it from a source that you trust",
        ),
    }
}
