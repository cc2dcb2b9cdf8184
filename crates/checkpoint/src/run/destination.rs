//! Where a plan is written, and what may be replaced there.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::{
    Plan,
    file::{Output, folder_of},
    folder::{check_replaceable, model_config},
    plan::{Notes, ShardPlan},
};

/// The file or folder to write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// Its path.
    pub path: PathBuf,
    /// Whether to replace what is there: a file, an empty folder, or a folder that wavetile wrote.
    /// The input is never replaced, and a symbolic link is never written through.
    pub force: bool,
}

/// The shards being written. If they are dropped without a commit, they are deleted.
pub(super) struct Claim {
    pub outputs: Vec<Output>,
    path: PathBuf,
    replace: bool,
}

impl Destination {
    /// A destination that must not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Destination {
            path: path.into(),
            force: false,
        }
    }

    /// Checks the path, and reserves the disk space for every shard before the work.
    pub(super) fn claim(&self, plan: &Plan) -> Result<Claim> {
        // With a slash at its end, the name of a link would stand for the link's target.
        let path: PathBuf = self.path.components().collect();
        let (is_folder, replace) = (plan.folder.is_some(), path.symlink_metadata().is_ok());
        if is_folder {
            check_folder(&path, plan)?;
        } else {
            check_file(&self.path, plan)?;
        }
        ensure!(!replace || self.force, "it exists; --force replaces it");
        let parent = folder_of(&path);
        ensure!(
            parent.is_dir(),
            "there is no folder {} to write it in",
            parent.display()
        );

        let create = |shard: &ShardPlan| Output::create(parent, &shard.metadata, shard.entries());
        let outputs = plan.shards.iter().map(create).collect::<Result<Vec<_>>>()?;
        if let (false, Ok(old)) = (is_folder, path.metadata()) {
            outputs[0].set_permissions(old.permissions())?;
        }
        Ok(Claim {
            outputs,
            path,
            replace,
        })
    }
}

/// Whether `path` is one of the files that are read, or a folder that holds one.
fn holds_input(path: &Path, plan: &Plan) -> bool {
    let Ok(path) = path.canonicalize() else {
        return false;
    };
    let mut inputs = plan.inputs.iter().filter_map(|it| it.canonicalize().ok());
    inputs.any(|input| input.starts_with(&path))
}

fn check_file(path: &Path, plan: &Plan) -> Result<()> {
    let spelling = path.to_string_lossy();
    let names_a_file =
        (path.file_name()).is_some_and(|name| spelling.ends_with(&*name.to_string_lossy()));
    ensure!(
        names_a_file && !path.is_dir(),
        "it is a folder; name a file"
    );
    ensure!(
        !holds_input(path, plan),
        "it is the input too; write to another file"
    );
    ensure!(!path.exists() || path.is_file(), "it is not a regular file");
    if plan.must_stand_alone
        && let Some(config) = model_config(path)
    {
        bail!(
            "it would hold the weights of the model that {config:?} describes, and transformers and \
             vLLM would load them wrongly; quantise the model's folder, or write to another place, or \
             pass --other-loader if neither will load the result"
        );
    }
    Ok(())
}

fn check_folder(path: &Path, plan: &Plan) -> Result<()> {
    ensure!(
        !holds_input(path, plan),
        "it is the input too, or holds it; write to another folder"
    );
    ensure!(
        path.file_name().is_some(),
        "name the folder itself, not `.` or `..`"
    );
    if path.is_dir() {
        check_replaceable(path)?;
    } else if path.exists() {
        bail!("it is a file, and the input is a folder; name a folder");
    }
    Ok(())
}

impl Claim {
    pub fn commit(self, plan: &Plan, notes: &mut Notes) -> Result<()> {
        let link = self.path.read_link();
        let mut shards = plan.shards.iter().zip(self.outputs);
        match &plan.folder {
            Some(folder) => {
                let shards =
                    shards.map(|(shard, output)| (&*shard.source, shard.entries(), output));
                folder.commit(shards.collect(), &self.path, self.replace)?;
            }
            None => shards.try_for_each(|(_, output)| output.commit(&self.path, self.replace))?,
        }
        if let Ok(target) = link {
            notes.add(format!(
                "note: {:?} was a symbolic link; the link is replaced, and {target:?} is unchanged",
                self.path
            ));
        }
        Ok(())
    }
}
