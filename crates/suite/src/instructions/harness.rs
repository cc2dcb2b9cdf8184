//! Launching a small hand-indexed kernel, on the device's own path or on the portable one.

use cubecl::{prelude::*, server::Handle};

/// Which instructions a kernel may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Path {
    Device,
    Portable,
}

impl Path {
    pub(crate) const BOTH: [Path; 2] = [Path::Device, Path::Portable];
}

/// On the portable path, this makes the rest of the kernel see a runtime that wavetile does not know.
#[cube]
#[allow(unused_variables, reason = "it is used as the kernel is expanded")]
pub(crate) fn take(#[comptime] path: Path) {
    intrinsic!(|scope| {
        let properties = scope.state().device_properties.as_deref().cloned();
        if let (Path::Portable, Some(mut properties)) = (path, properties) {
            properties.identity.fingerprint = "unknown".into();
            scope.device_properties(&properties);
        }
    })
}

/// The whole of `handle`, as elements of `size` bytes.
pub(crate) fn argument(handle: &Handle, size: usize) -> BufferArg {
    // SAFETY: the length is the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), handle.size_in_used() as usize / size) }
}

/// `values` on the device, as 4-byte elements.
pub(crate) fn upload<T: bytemuck::Pod>(client: &Client, values: &[T]) -> BufferArg {
    argument(&client.create_from_slice(bytemuck::cast_slice(values)), 4)
}

/// Gives `launch` an output of `count` words of junk, and reads it back.
pub(crate) fn results<T: bytemuck::Pod>(
    client: &Client,
    count: usize,
    launch: impl FnOnce(BufferArg),
) -> anyhow::Result<Vec<T>> {
    let output = client.create_from_slice(&vec![0xa5; 4 * count]);
    launch(argument(&output, 4));
    let bytes = client.read_one(output)?;
    Ok(bytes
        .chunks(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect())
}

/// One workgroup.
pub(crate) fn single() -> CubeCount {
    CubeCount::new_1d(1)
}

/// Seeded random words.
pub(crate) fn random_words(count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| random.u32(..)).collect()
}
