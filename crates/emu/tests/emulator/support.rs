//! Short ways to make buffers, run kernels and collect faults.

use cubecl::{prelude::*, server::Handle};
use wavetile::Arch;
use wavetile_emu::{Access, AccessKind, Emulator, Fault, Memory, Thread};

pub const ONE: CubeCount = CubeCount::Static(1, 1, 1);

pub fn threads(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}

pub fn both_wave_sizes() -> [Emulator; 2] {
    [32, 64].map(|lanes| Emulator::new(Arch::Gfx942).with_wave_size(lanes))
}

pub fn wave_size(client: &Client) -> usize {
    client.properties().hardware.plane_size_max as usize
}

/// A whole buffer as a kernel argument.
pub fn arg(buffer: &Handle) -> BufferArg {
    // SAFETY: CubeCL takes the length that a kernel sees from the handle, and the emulator checks
    // every access.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), buffer.size_in_used() as usize / 4) }
}

pub fn upload(client: &Client, words: impl IntoIterator<Item = u32>) -> Handle {
    client.create_from_slice(u32::as_bytes(&words.into_iter().collect::<Vec<_>>()))
}

pub fn download(client: &Client, buffer: &Handle) -> Vec<u32> {
    u32::from_bytes(&client.read_one(buffer.clone()).unwrap()).to_vec()
}

/// The `words` that a launch leaves in a fresh buffer.
pub fn output(client: &Client, words: usize, launch: impl FnOnce(BufferArg)) -> Vec<u32> {
    let out = client.empty(4 * words);
    launch(arg(&out));
    download(client, &out)
}

/// The faults of a launch that is given a fresh buffer of `words`.
pub fn faults(
    emulator: &Emulator,
    words: usize,
    launch: impl FnOnce(&Client, BufferArg),
) -> Vec<Fault> {
    let client = emulator.client();
    launch(&client, arg(&client.empty(4 * words)));
    taken(emulator)
}

pub fn taken(emulator: &Emulator) -> Vec<Fault> {
    let reports = emulator.take_reports().into_iter();
    reports.flat_map(|report| report.faults).collect()
}

/// The first LDS allocation.
pub const LDS: Memory = Memory::Lds {
    index: 0,
    name: None,
};

pub fn buffer(index: usize) -> Memory {
    Memory::Buffer { index, name: None }
}

/// A thread of the first workgroup.
pub fn thread(wave: usize, lane: usize) -> Thread {
    let (workgroup, wave, lane) = ([0; 3], wave as u32, lane as u32);
    Thread {
        workgroup,
        wave,
        lane,
    }
}

/// The thread of the first workgroup whose `UNIT_POS` is `position`.
pub fn unit(emulator: &Emulator, position: usize) -> Thread {
    thread(
        position / emulator.wave_size(),
        position % emulator.wave_size(),
    )
}

pub fn read(thread: Thread) -> Access {
    let kind = AccessKind::Read;
    Access { thread, kind }
}

pub fn write(thread: Thread) -> Access {
    let kind = AccessKind::Write;
    Access { thread, kind }
}
