//! Walks clang offload bundles, plain and compressed.

use std::io::{self, Read};

use rayon::prelude::*;

use super::{Kernel, code_object};
use crate::Error;

/// The most bytes that one compressed bundle may expand to: 2 GiB. Only one bundle is in memory at
/// a time.
pub const DECOMPRESSION_LIMIT: u64 = 2 << 30;

const PLAIN: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const COMPRESSED: &[u8] = b"CCOB";
const BITCODE: &[u8] = b"BC\xC0\xDE";

pub(super) fn starts(bytes: &[u8]) -> bool {
    bytes.starts_with(PLAIN) || bytes.starts_with(COMPRESSED)
}

/// Reads concatenated bundles, and skips the zeros that a linker puts between them.
pub(super) fn kernels(bytes: &[u8]) -> Result<Vec<Kernel>, Error> {
    let mut kernels = Vec::new();
    let mut at = 0;
    while let Some(padding) = bytes[at..].iter().position(|&byte| byte != 0) {
        at += padding;
        let mut bundle = Cursor::new(&bytes[at..], format!("offload bundle at byte {at}"));
        if bundle.all.starts_with(COMPRESSED) {
            let plain = decompress(&mut bundle)?;
            read_plain(Cursor::new(&plain, bundle.part.clone()), &mut kernels)?;
            at += bundle.position();
        } else {
            at += read_plain(bundle, &mut kernels)?;
        }
    }
    Ok(kernels)
}

/// Adds the kernels of one plain bundle, and returns its length.
fn read_plain(mut bundle: Cursor, kernels: &mut Vec<Kernel>) -> Result<usize, Error> {
    bundle.expect_plain_magic()?;
    let mut objects = Vec::new();
    let (mut end, mut total) = (0, 0);
    for _ in 0..bundle.number(8)? {
        let (offset, size, id_length) = (bundle.number(8)?, bundle.number(8)?, bundle.number(8)?);
        let id = String::from_utf8_lossy(bundle.take(id_length)?);
        let stop = offset.saturating_add(size);
        total = size.saturating_add(total);
        if stop.max(total) > bundle.all.len() as u64 {
            return Err(bundle.damaged(format!(
                "entry `{id}` needs {} bytes, and there are {}",
                stop.max(total),
                bundle.all.len()
            )));
        }
        let entry = &bundle.all[offset as usize..stop as usize];
        end = end.max(stop as usize);
        // The other entries hold host code, bitcode or SPIR-V, which have no descriptors yet.
        if id.contains("-amdgcn-") && !entry.is_empty() && !entry.starts_with(BITCODE) {
            objects.push((entry, format!("code object `{id}` in the {}", bundle.part)));
        }
    }
    let found: Vec<_> = (objects.par_iter())
        .map(|(entry, part)| code_object::kernels(entry, part))
        .collect();
    for object in found {
        kernels.extend(object?);
    }
    Ok(end.max(bundle.position()))
}

/// Expands one `CCOB` bundle and leaves the cursor after it.
fn decompress(bundle: &mut Cursor) -> Result<Vec<u8>, Error> {
    bundle.take(COMPRESSED.len() as u64)?;
    let (version, method) = (bundle.number(2)?, bundle.number(2)?);
    let (stored, size) = match version {
        1 => (None, bundle.number(4)?),
        2 => (Some(bundle.number(4)?), bundle.number(4)?),
        3 => (Some(bundle.number(8)?), bundle.number(8)?),
        _ => return Err(bundle.damaged(format!("version {version}, where 1 to 3 are known"))),
    };
    let _hash = bundle.number(8)?;
    if size > DECOMPRESSION_LIMIT {
        let limit = DECOMPRESSION_LIMIT;
        return Err(Error::BundleTooLarge { size, limit });
    }
    // Version 1 has no stored size: it ends where its stream does.
    let mut stream = match stored {
        Some(stored) => bundle.take(stored.saturating_sub(bundle.position() as u64))?,
        None => bundle.rest,
    };
    let plain = match method {
        0 => expand(flate2::bufread::ZlibDecoder::new(&mut stream), size),
        1 => zstd::Decoder::with_buffer(&mut stream).and_then(|mut decoder| {
            // Clang's long-range matching uses windows beyond the decoder's default.
            decoder.window_log_max(DECOMPRESSION_LIMIT.ilog2())?;
            expand(decoder.single_frame(), size)
        }),
        _ => return Err(bundle.damaged(format!("compression method {method} is unknown"))),
    };
    if stored.is_none() {
        bundle.rest = stream;
    }
    plain.map_err(|reason| bundle.damaged(reason))
}

fn expand(stream: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let mut stream = stream.take(size + 1);
    let mut plain = vec![0; PLAIN.len()];
    stream.read_exact(&mut plain)?;
    if plain != PLAIN {
        return Err(io::Error::other("it does not expand to a bundle"));
    }
    stream.read_to_end(&mut plain)?;
    if plain.len() as u64 != size {
        let reason = format!("it does not expand to the {size} bytes that its header states");
        return Err(io::Error::other(reason));
    }
    Ok(plain)
}

/// Bytes read from the front, with the name that errors give them.
struct Cursor<'a> {
    all: &'a [u8],
    rest: &'a [u8],
    part: String,
}

impl<'a> Cursor<'a> {
    fn new(all: &'a [u8], part: String) -> Self {
        let rest = all;
        Cursor { all, rest, part }
    }

    fn position(&self) -> usize {
        self.all.len() - self.rest.len()
    }

    fn damaged(&self, reason: impl std::fmt::Display) -> Error {
        Error::damaged(&self.part, reason)
    }

    fn expect_plain_magic(&mut self) -> Result<(), Error> {
        let rest = self.rest.strip_prefix(PLAIN);
        self.rest = rest.ok_or_else(|| self.damaged("it does not start as a bundle does"))?;
        Ok(())
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8], Error> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        let taken = self.rest.split_off(..count);
        taken.ok_or_else(|| self.damaged(format!("it is cut short at {} bytes", self.all.len())))
    }

    /// A little-endian number of `bytes` bytes.
    fn number(&mut self, bytes: u64) -> Result<u64, Error> {
        let digits = self.take(bytes)?.iter().rev();
        Ok(digits.fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}
