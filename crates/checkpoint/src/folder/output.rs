//! Writes a model folder, which appears whole or not at all.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{CONFIG, Folder, INDEX, Index, name_of};
use crate::file::{Entry, Output, folder_of, partial};

/// This file lists the files that wavetile wrote into a folder. wavetile may replace only those
/// files.
const RECEIPT: &str = ".wavetile.json";

/// What a new folder holds beside its shards.
#[derive(Debug)]
pub struct FolderOutput {
    pub source: Folder,
    /// The text of config.json.
    pub config: String,
}

/// Refuses a folder that holds anything that wavetile did not write.
pub fn check_replaceable(folder: &Path) -> Result<()> {
    let receipt = fs::read(folder.join(RECEIPT)).unwrap_or_default();
    let receipt: Value = serde_json::from_slice(&receipt).unwrap_or_default();
    let files = receipt["files"].as_array().into_iter().flatten();
    let ours: BTreeSet<_> = (files.filter_map(Value::as_str))
        .chain(receipt["files"].is_array().then_some(RECEIPT))
        .flat_map(|file| Path::new(file).ancestors())
        .collect();
    let mut folders = vec![folder.to_owned()];
    while let Some(next) = folders.pop() {
        for entry in next.read_dir()? {
            let entry = entry?;
            let path = entry.path();
            let name = path.strip_prefix(folder)?;
            if !ours.contains(name) {
                bail!(
                    "it holds {name:?}, which wavetile did not write; --force replaces only an \
                     empty folder or one that wavetile wrote, so name another"
                );
            }
            if entry.file_type()?.is_dir() {
                folders.push(path);
            }
        }
    }
    Ok(())
}

impl FolderOutput {
    /// Gathers the finished shards and the other files in a new folder, and names it `path`. Each
    /// shard comes with the path of the one that it was made from, and with its tensors.
    pub fn commit(
        &self,
        shards: Vec<(&Path, Vec<Entry>, Output)>,
        path: &Path,
        replace: bool,
    ) -> Result<()> {
        // Dropping this removes the unfinished folder after an error, or the old folder after a
        // replacement.
        let scratch = partial().tempdir_in(folder_of(path))?;
        let [new, old] = ["new", "old"].map(|name| scratch.path().join(name));
        fs::create_dir(&new)?;
        let names = self.fill(&new, shards)?;
        if !replace {
            return Ok(fs::rename(&new, path)?);
        }
        for name in names {
            let file = File::options().write(true).open(new.join(&name))?;
            if let Ok(old) = path.join(name).metadata() {
                file.set_permissions(old.permissions())?;
            }
            // The old folder must not be removed before the new one is on disk.
            file.sync_all()?;
        }
        let permissions = path.metadata().map(|facts| facts.permissions());
        if path.is_dir() {
            check_replaceable(path)?;
        }
        fs::rename(path, &old)?;
        if let Err(error) = fs::rename(&new, path) {
            if fs::rename(&old, path).is_err() {
                let kept = scratch.keep();
                bail!(
                    "{error}; the folder that was there is in {}",
                    kept.display()
                );
            }
            return Err(error.into());
        }
        Ok(permissions.map_or(Ok(()), |it| fs::set_permissions(path, it))?)
    }

    /// Returns the names of the files.
    fn fill(&self, new: &Path, shards: Vec<(&Path, Vec<Entry>, Output)>) -> Result<Vec<PathBuf>> {
        let (mut names, mut weight_map, mut total) = (Vec::new(), BTreeMap::new(), 0);
        for (source, entries, output) in shards {
            let name = name_of(source);
            output.commit(&new.join(&name), false)?;
            total += entries.iter().map(Entry::bytes).sum::<usize>();
            weight_map.extend(entries.into_iter().map(|it| (it.name, name.clone())));
            names.push(name.into());
        }
        let mut create = |name: &Path| {
            names.push(name.to_owned());
            fs::create_dir_all(folder_of(&new.join(name)))?;
            File::create_new(new.join(name))
        };
        for (name, version) in &self.source.companions {
            let (source, copying) = (self.source.path.join(name), || format!("copying {name:?}"));
            let mut file = File::open(&source).with_context(copying)?;
            io::copy(&mut file, &mut create(name)?).with_context(copying)?;
            version.check(&file, &source)?;
        }
        create(CONFIG.as_ref())?.write_all(self.config.as_bytes())?;
        if let Some(Index { metadata, .. }) = &self.source.index {
            let mut metadata = metadata.as_object().cloned().unwrap_or_default();
            metadata.insert("total_size".to_owned(), total.into());
            let index = Index {
                metadata: metadata.into(),
                weight_map,
            };
            create(INDEX.as_ref())?.write_all(&serde_json::to_vec_pretty(&index)?)?;
        }
        let files: Vec<_> = names.iter().map(|name| name.to_string_lossy()).collect();
        fs::write(new.join(RECEIPT), json!({ "files": files }).to_string())?;
        Ok(names)
    }
}
