//! Converts between any two strided views, which covers copy, transpose and permute.

mod arrange;
mod axes;
mod copied;
mod job;
mod kernels;
mod tiling;

use cubecl::prelude::*;
use wavetile::{Error, Overflow, Target, TensorView};

use arrange::Arranged;
use job::Job;
pub use tiling::Tiling;

/// Writes each element of `source` to the same index of `destination`, in its format.
///
/// The two have the same lengths and any strides, so a destination with permuted strides receives
/// a transposition. They must not overlap, unless they are the very same view. The call queues one
/// kernel and does not wait for it.
pub fn convert(
    client: &Client,
    source: &TensorView,
    destination: &TensorView,
    overflow: Overflow,
) -> Result<(), Error> {
    convert_tiled(client, source, destination, overflow, None)
}

/// [`convert`] with a tiling of the caller's choice, for tuning it to a device.
pub fn convert_tiled(
    client: &Client,
    source: &TensorView,
    destination: &TensorView,
    overflow: Overflow,
    tiling: Option<Tiling>,
) -> Result<(), Error> {
    let (from, to) = (source.descriptor(), destination.descriptor());
    if !from.lengths().eq(to.lengths()) {
        let (found, expected) = (to.lengths().collect(), from.lengths().collect());
        return Err(Error::Lengths {
            what: "destination",
            found,
            expected,
        });
    }
    if from.elements() == 0 {
        return Ok(());
    }
    let target = Target::of(client)?;
    let arranged = Arranged::new(source, destination)?;
    let tiling = tiling.unwrap_or_else(|| Tiling::choose(&target, &arranged));
    Job::new(client, &target, &arranged, tiling, overflow).launch(arranged.form)
}
