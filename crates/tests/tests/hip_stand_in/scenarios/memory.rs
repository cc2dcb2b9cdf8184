//! Host data goes to a device that wavetile opened, and comes back.

use std::mem;

use anyhow::{Result, ensure};
use cubecl::{bytes::Bytes, future::block_on};
use wavetile_attach::Api;

use super::{Joined, same};
use crate::{
    caller::wrap,
    driver::{Chip, GFX942, hip},
    kernels::{self, BYTES, GRID},
    process::Scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("host_data_goes_up_and_comes_back", GFX942, round_trip),
        Scenario::new("pitched_tensors_go_up_and_come_back", GFX942, pitched),
        Scenario::new("a_launch_finds_the_uploaded_data", GFX942, launch),
        Scenario::new("foreign_memory_is_read_and_written", GFX942, foreign),
    ]
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
    data
}

/// All the uploads are queued together, so an upload that reuses a host buffer too early corrupts the
/// data.
fn round_trip(chip: Chip) -> Result<()> {
    let client = wavetile_attach::open(Api::Hip, chip.index)?;
    let data = [0, 1, 7, 4096, 4097, 300_001, 9 << 20, 13].map(noise);
    let handles = data.each_ref().map(|it| client.create_from_slice(it));
    for (handle, data) in handles.into_iter().zip(data) {
        ensure!(
            client.read_one(handle)?[..] == data,
            "{} bytes changed",
            data.len()
        );
    }
    Ok(())
}

fn pitched(chip: Chip) -> Result<()> {
    let client = wavetile_attach::open(Api::Hip, chip.index)?;
    let (shape, data) = ([3, 5, 37], noise(3 * 5 * 37 * 4));
    let tensor = client.create_tensor_from_slice(&data, shape.into(), 4);
    let pitch = 4 * tensor.strides[1];
    ensure!(pitch > 37 * 4, "the rows have no padding");
    let raw = client.read_one(tensor.memory.clone())?;
    for (row, expected) in data.chunks(37 * 4).enumerate() {
        same(
            "a row on the device",
            &raw[row * pitch..][..37 * 4],
            expected,
        )?;
    }
    let descriptor = tensor
        .memory
        .copy_descriptor(shape.into(), tensor.strides, 4);
    same(
        "the tensor",
        &client.read_tensor(vec![descriptor])?[0][..],
        &data,
    )
}

/// The handles are dropped while the launch is still queued, so the next upload may reuse their memory.
fn launch(chip: Chip) -> Result<()> {
    let client = wavetile_attach::open(Api::Hip, chip.index)?;
    let inputs = [0, 1, 2].map(|more| noise(BYTES + more));
    for input in &inputs {
        let buffers = [
            client.create_from_slice(input),
            client.empty(4),
            client.empty(BYTES),
        ];
        kernels::scale(&client, &buffers, GRID, 1);
    }
    client.memory_cleanup()?;
    block_on(client.sync())?;
    let launches = mem::take(&mut hip().ran);
    let found = Vec::from_iter(launches.iter().map(|ran| &ran.memory[0][..64]));
    ensure!(
        launches.iter().all(|ran| ran.stream != 0),
        "it took the default stream"
    );
    same("inputs", &found[..], &inputs.each_ref().map(|it| &it[..64]))
}

fn foreign(chip: Chip) -> Result<()> {
    let Joined {
        caller,
        stream,
        addresses,
        buffers,
    } = Joined::new(chip)?;
    let mut expected = noise(BYTES);
    caller.write(addresses[0], &expected)?;
    let middle = wrap(&stream, addresses[0] + 4101, 50)?;
    stream.enqueue(|client| {
        same(
            "the range",
            &client.read_one(middle.clone())?[..],
            &expected[4101..][..50],
        )?;
        client.write(&middle, Bytes::from_bytes_vec(noise(50)));
        expected[4101..][..50].copy_from_slice(&noise(50));
        ensure!(
            client.read_one(buffers[0].clone())?[..] == expected,
            "the write went elsewhere"
        );
        Ok(())
    })
}
