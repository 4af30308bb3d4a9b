//! Reads a tar archive. The `tar` crate decodes each header. Its own iterator is not used, because that puts no
//! limit on an extension's size, ends a PAX value at a newline, and does not know PAX's sparse files.

use std::collections::BTreeMap;
use std::io::{self, Read};

use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

const BLOCK_BYTES: u64 = 512;
/// For a long name, an entry's PAX records, or the map of a sparse file.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

type PaxRecords = BTreeMap<Vec<u8>, Vec<u8>>;

pub(crate) struct TarEntry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub mode: u32,
    pub modified: Timespec,
    pub attributes: Vec<(Vec<u8>, Vec<u8>)>,
    /// The file's length, with any holes.
    pub size: u64,
    /// The offset and length of each part of the file that the archive holds, in the archive's order.
    pub extents: Vec<(u64, u64)>,
}

/// Reading from this gives the content of the current entry.
pub(crate) struct TarReader<R> {
    source: R,
    /// How much of the archive has been read.
    pub position: u64,
    unread: u64,
    /// Whether the block of zeros that ends an archive was found. Some tools leave it out of a layer.
    pub has_end_mark: bool,
}

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl<R: Read> Read for TarReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.by_ref().take(self.unread).read(buffer)?;
        if count == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(malformed("it ends in the middle of a file"));
        }
        self.unread -= count as u64;
        self.position += count as u64;
        Ok(count)
    }
}

impl<R: Read> TarReader<R> {
    pub fn new(source: R) -> Self {
        Self {
            source,
            position: 0,
            unread: 0,
            has_end_mark: false,
        }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<TarEntry>> {
        let mut records = PaxRecords::new();
        let mut extension_bytes = 0u64;
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            use EntryType::{GNULongLink, GNULongName, XGlobalHeader, XHeader};
            if !matches!(kind, XHeader | XGlobalHeader | GNULongName | GNULongLink) {
                return self.start_entry(&header, records).map(Some);
            }
            self.unread = header.entry_size()?;
            extension_bytes = extension_bytes.saturating_add(self.unread.max(BLOCK_BYTES));
            if extension_bytes > MAX_EXTENSION_BYTES {
                return Err(malformed("an entry's headers are over the limit of 1M"));
            }
            let mut data = Vec::new();
            self.read_to_end(&mut data)?;
            let name = || {
                data.split(|byte| *byte == 0)
                    .next()
                    .unwrap_or_default()
                    .to_vec()
            };
            match kind {
                XHeader => parse_pax(&data, &mut records)
                    .ok_or_else(|| malformed("a PAX record is malformed"))?,
                GNULongName => records.extend([(b"path".to_vec(), name())]),
                GNULongLink => records.extend([(b"linkpath".to_vec(), name())]),
                // Docker ignores global records too.
                _ => {}
            }
        }
        Ok(None)
    }

    fn read_up_to(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count as usize);
        self.position += self.source.by_ref().take(count).read_to_end(&mut bytes)? as u64;
        Ok(bytes)
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        if self.unread > 0 {
            io::copy(self, &mut io::sink())?;
        }
        self.read_up_to(self.position.next_multiple_of(BLOCK_BYTES) - self.position)?;
        let block = self.read_up_to(BLOCK_BYTES)?;
        if block.iter().all(|byte| *byte == 0) {
            self.has_end_mark = !block.is_empty();
            return Ok(None);
        }
        if block.len() as u64 == BLOCK_BYTES {
            let header = Header::from_byte_slice(&block);
            let mut expected = header.clone();
            expected.set_cksum();
            if header.cksum().ok() == Some(expected.cksum()?) {
                return Ok(Some(header.clone()));
            }
        }
        Err(malformed(if self.position <= BLOCK_BYTES {
            "it is not a tar archive"
        } else {
            "a tar header is damaged or cut short"
        }))
    }

    fn start_entry(&mut self, header: &Header, records: PaxRecords) -> io::Result<TarEntry> {
        let record = |key: &str| {
            records
                .get(key.as_bytes())
                .filter(|value| !value.is_empty())
        };
        let path = record("GNU.sparse.name").or(record("path")).cloned();
        let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
        let link = record("linkpath").cloned();
        let link =
            link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
        let kind = match header.entry_type() {
            EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
            kind => kind,
        };
        // As in Go's reader, a size on any other kind of entry has no data behind it.
        let stored = match record("size") {
            _ if kind != EntryType::Regular => 0,
            Some(size) => number(size)?,
            None => header.entry_size()?,
        };
        let mut size = stored;
        let mut extents = vec![(0, stored)];
        self.unread = stored;
        if header.entry_type().is_gnu_sparse() {
            size = header.size()?;
            extents = self.read_gnu_map(header)?;
        } else if let Some(real_size) = record("GNU.sparse.realsize").or(record("GNU.sparse.size"))
        {
            size = number(real_size)?;
            let numbers = match record("GNU.sparse.map") {
                Some(map) => map.split(|byte| *byte == b',').map(number).collect(),
                None if record("GNU.sparse.major").is_some() => self.read_pax_map(),
                None => Err(malformed("it has a sparse file in GNU's format 0.0")),
            }?;
            extents = numbers
                .chunks_exact(2)
                .map(|pair| (pair[0], pair[1]))
                .collect();
        }
        let held = extents
            .iter()
            .map(|(_, length)| *length)
            .fold(0, u64::saturating_add);
        let is_within = |(offset, length): &(u64, u64)| offset.saturating_add(*length) <= size;
        if held != self.unread || held > size || !extents.iter().all(is_within) {
            return Err(malformed("a sparse file's map does not match its size"));
        }
        let modified = match record("mtime") {
            Some(time) => pax_time(time).ok_or_else(|| malformed("a PAX time is malformed"))?,
            None => Timespec {
                // Some tools leave a field blank for zero.
                tv_sec: header.mtime().unwrap_or(0) as i64,
                tv_nsec: 0,
            },
        };
        let attribute = |(key, value): (Vec<u8>, _)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value))
        };
        Ok(TarEntry {
            kind,
            path,
            link,
            mode: header.mode().unwrap_or(0),
            modified,
            attributes: records.into_iter().filter_map(attribute).collect(),
            size,
            extents,
        })
    }

    /// The map starts in the header, and goes on in blocks that the entry's size does not count.
    fn read_gnu_map(&mut self, header: &Header) -> io::Result<Vec<(u64, u64)>> {
        let header = header
            .as_gnu()
            .ok_or_else(|| malformed("a sparse file has no GNU header"))?;
        let mut extents = Vec::new();
        let mut add = |parts: &[GnuSparseHeader]| -> io::Result<()> {
            for part in parts.iter().filter(|part| !part.is_empty()) {
                extents.push((part.offset()?, part.length()?));
            }
            Ok(())
        };
        add(&header.sparse)?;
        let start = self.position;
        let mut goes_on = header.is_extended();
        while goes_on {
            self.check_map_size(start)?;
            let mut block = GnuExtSparseHeader::new();
            self.source.read_exact(block.as_mut_bytes())?;
            self.position += BLOCK_BYTES;
            add(block.sparse())?;
            goes_on = block.is_extended();
        }
        Ok(extents)
    }

    /// The entry's data starts with a count and that many pairs, one number to a line, padded to a block.
    fn read_pax_map(&mut self) -> io::Result<Vec<u64>> {
        let start = self.position;
        let mut numbers: Vec<u64> = Vec::new();
        let mut line = Vec::new();
        let is_whole = |numbers: &[u64]| {
            numbers
                .first()
                .is_some_and(|count| numbers.len() as u64 > count.saturating_mul(2))
        };
        while !is_whole(&numbers) {
            self.check_map_size(start)?;
            let mut block = [0; BLOCK_BYTES as usize];
            self.read_exact(&mut block)?;
            for byte in block {
                if byte == b'\n' {
                    numbers.push(number(&std::mem::take(&mut line))?);
                } else {
                    line.push(byte);
                }
            }
        }
        Ok(numbers.split_off(1))
    }

    fn check_map_size(&self, start: u64) -> io::Result<()> {
        if self.position - start >= MAX_EXTENSION_BYTES {
            return Err(malformed("a sparse file's map is over the limit of 1M"));
        }
        Ok(())
    }
}

fn number(digits: &[u8]) -> io::Result<u64> {
    let parsed = String::from_utf8_lossy(digits).parse();
    parsed.map_err(|_| malformed("a number in a header is malformed"))
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn parse_pax(mut data: &[u8], records: &mut PaxRecords) -> Option<()> {
    while !data.is_empty() {
        let space = data.iter().position(|byte| *byte == b' ')?;
        let length = usize::try_from(number(&data[..space]).ok()?).ok()?;
        let record = data.get(space + 1..length)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|byte| *byte == b'=')?;
        records.insert(record[..equals].to_vec(), record[equals + 1..].to_vec());
        data = &data[length..];
    }
    Some(())
}

fn pax_time(value: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(value).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    let whole = Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: 0,
    };
    let part = Timespec {
        tv_sec: 0,
        tv_nsec: nanoseconds.into(),
    };
    if text.starts_with('-') {
        whole.checked_sub(part)
    } else {
        whole.checked_add(part)
    }
}

/// A name in an archive as a path from its root, with no `.` or `..`. It is `None` if it climbs out of the root.
///
/// A leading `/` means the archive's own root, as tools such as ko and Nix write it.
pub(crate) fn path_in_root(name: &[u8]) -> Option<Vec<u8>> {
    let mut parts = Vec::new();
    for part in name.split(|byte| *byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => parts.truncate(parts.len().checked_sub(1)?),
            part => parts.push(part),
        }
    }
    Some(parts.join(&b'/'))
}
