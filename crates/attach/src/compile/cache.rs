//! Keeps values on disk, each in a file that its key names.
//!
//! A file holds a checksum of the key and the value, and then the value. The cache only saves time,
//! so a file that is damaged, or that cannot be read or written, counts as missing.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    sync::Once,
    time::{Duration, SystemTime},
};

use cubecl_common::hash::{StableHash, StableHasher};

const EXTENSION: &str = "wavetile-kernel";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// An entry that has not been used for this long is deleted.
const LIFETIME: Duration = DAY.saturating_mul(30);

pub(super) struct Cache {
    folder: PathBuf,
    pruned: Once,
}

impl Cache {
    /// The cache that the environment names, unless it is turned off.
    pub fn from_environment() -> Option<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let folder = match variable("WAVETILE_CACHE") {
            Some(folder) if folder == "off" => return None,
            Some(folder) => folder.into(),
            None => (variable("XDG_CACHE_HOME").map(PathBuf::from))
                .or_else(|| Some(env::home_dir()?.join(".cache")))?
                .join("wavetile/kernels"),
        };
        Some(Cache::new(folder))
    }

    fn new(folder: PathBuf) -> Self {
        let pruned = Once::new();
        Cache { folder, pruned }
    }

    fn path(&self, key: StableHash) -> PathBuf {
        self.folder.join(format!("{key:032x}.{EXTENSION}"))
    }

    pub fn get(&self, key: StableHash) -> Option<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(self.path(key)).ok()?, Vec::new());
        file.read_to_end(&mut bytes).ok()?;
        if age(file.metadata()) > DAY {
            let _ = file.set_modified(SystemTime::now());
        }
        let (stored, value) = bytes.split_first_chunk()?;
        (*stored == checksum(key, value)).then(|| value.to_vec())
    }

    pub fn put(&self, key: StableHash, value: &[u8]) {
        self.pruned.call_once(|| drop(self.prune()));
        drop(self.write(key, value));
    }

    /// Other processes see the whole file or none of it.
    fn write(&self, key: StableHash, value: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&[&checksum(key, value), value].concat())?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn prune(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let is_ours = entry.path().extension().is_some_and(|it| it == EXTENSION);
            if is_ours && age(entry.metadata()) > LIFETIME {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

fn checksum(key: StableHash, value: &[u8]) -> [u8; 16] {
    StableHasher::hash_one(&(key, value)).to_le_bytes()
}

fn age(metadata: io::Result<fs::Metadata>) -> Duration {
    let modified = metadata.and_then(|it| it.modified()).ok();
    modified
        .and_then(|it| it.elapsed().ok())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_makes_an_entry_missing() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().join("new"));
        cache.put(1, b"some code");
        assert_eq!(cache.get(1).unwrap(), b"some code");
        let whole = fs::read(cache.path(1)).unwrap();
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1;
            for damaged in [&flipped, &whole[..place]] {
                fs::write(cache.path(1), damaged).unwrap();
                assert_eq!(cache.get(1), None, "at byte {place}");
            }
        }
        fs::write(cache.path(2), whole).unwrap();
        assert_eq!(cache.get(2), None, "the entry of another key");
    }

    #[test]
    fn only_entries_that_went_unused_for_a_month_are_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, other) = (
            Cache::new(folder.path().into()),
            folder.path().join("notes.txt"),
        );
        fs::write(&other, "not ours").unwrap();
        (1..=2).for_each(|key| cache.put(key, b"code"));
        for path in [&cache.path(1), &cache.path(2), &other] {
            let long_ago = SystemTime::now() - 31 * DAY;
            File::open(path).unwrap().set_modified(long_ago).unwrap();
        }
        assert!(cache.get(2).is_some());

        Cache::new(folder.path().into()).put(3, b"code");
        assert_eq!(
            [1, 2, 3].map(|key| cache.get(key).is_some()),
            [false, true, true]
        );
        assert!(other.exists());
    }
}
