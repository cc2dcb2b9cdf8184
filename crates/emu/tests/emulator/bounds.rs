//! An access that is out of bounds or misaligned is an error that gives its address, even with the
//! checker off.

use cubecl::prelude::*;
use wavetile::Arch;
use wavetile_emu::{Access, Emulator, Fault, Memory};

use crate::support::{
    LDS, ONE, arg, both_wave_sizes, buffer, faults, read, taken, threads, unit, write,
};

fn checked_and_not() -> impl Iterator<Item = Emulator> {
    let unchecked = both_wave_sizes().map(Emulator::without_checker);
    both_wave_sizes().into_iter().chain(unchecked)
}

/// An access to the word just past `size` bytes.
fn overrun(memory: Memory, size: u64, access: Access) -> Fault {
    let bytes = size..size + 4;
    Fault::OutOfBounds {
        memory,
        bytes,
        size,
        access,
    }
}

#[cube(launch, address_type = "dynamic")]
fn store_from(out: &mut [u32], first: usize) {
    out[first + UNIT_POS as usize] = 1;
}

#[test]
fn a_store_past_its_buffer_names_the_bytes_and_the_thread() {
    for emulator in checked_and_not() {
        let found = faults(&emulator, 100, |client, out| {
            store_from::launch(client, ONE, threads(128), AddressType::U32, out, 0);
        });
        let access = write(unit(&emulator, 100));
        assert_eq!(found, [overrun(buffer(0), 400, access)]);
    }
}

#[test]
fn a_huge_index_does_not_wrap_back_into_the_buffer() {
    let emulator = Emulator::new(Arch::Gfx942);
    for (addresses, first, start) in [
        (AddressType::U32, 1 << 30, 1 << 32),
        (AddressType::U64, 1 << 40, 1 << 42),
        (AddressType::U64, 1 << 62, u64::MAX),
    ] {
        let found = faults(&emulator, 100, |client, out| {
            store_from::launch(client, ONE, threads(1), addresses, out, first);
        });
        assert!(
            matches!(&found[..], [Fault::OutOfBounds { bytes, .. }] if bytes.start == start),
            "{found:?}"
        );
    }
}

#[test]
fn a_part_of_an_allocation_has_its_own_bounds() {
    let emulator = Emulator::new(Arch::Gfx942);
    let client = emulator.client();
    let part = client.empty(1024).offset_start(256).offset_end(512);
    store_from::launch(&client, ONE, threads(65), AddressType::U32, arg(&part), 0);
    let found = taken(&emulator);
    assert!(
        matches!(found[..], [Fault::OutOfBounds { size: 256, .. }]),
        "{found:?}"
    );
}

#[cube(launch)]
fn read_past_lds(out: &mut [u32]) {
    let mut first = Shared::<[u32]>::new_slice(64usize);
    let mut second = Shared::<[u32]>::new_slice(64usize);
    first[UNIT_POS as usize] = 1;
    second[UNIT_POS as usize] = 2;
    sync_cube();
    out[UNIT_POS as usize] = first[UNIT_POS as usize + 1];
}

#[test]
fn a_read_past_one_lds_allocation_does_not_reach_the_next() {
    for emulator in checked_and_not() {
        let found = faults(&emulator, 64, |client, out| {
            read_past_lds::launch(client, ONE, threads(64), out)
        });
        let access = read(unit(&emulator, 63));
        assert_eq!(found, [overrun(LDS, 256, access)]);
    }
}

#[cube(launch)]
fn index_local(out: &mut [u32]) {
    let mut local = Array::<u32>::new(40usize);
    local[UNIT_POS as usize] = 1;
    out[UNIT_POS as usize] = local[0];
}

#[test]
fn a_local_array_has_bounds_too() {
    for emulator in checked_and_not() {
        let found = faults(&emulator, 64, |client, out| {
            index_local::launch(client, ONE, threads(64), out)
        });
        let access = write(unit(&emulator, 40));
        assert_eq!(found, [overrun(Memory::Local, 160, access)]);
    }
}

#[cube(launch)]
fn store_chunk(out: &mut [Vector<u32, Const<4>>]) {
    out[1] = Vector::new(1u32);
}

#[test]
fn a_wide_access_to_a_buffer_that_starts_off_its_width_is_misaligned() {
    for emulator in checked_and_not() {
        let client = emulator.client();
        store_chunk::launch(
            &client,
            ONE,
            threads(1),
            arg(&client.empty(256).offset_start(4)),
        );
        let access = write(unit(&emulator, 0));
        let (memory, bytes) = (buffer(0), 16..32);
        assert_eq!(
            taken(&emulator),
            [Fault::Misaligned {
                memory,
                bytes,
                alignment: 16,
                excess: 4,
                access
            }]
        );
    }
}

#[cube(launch)]
fn store_to_either(even: &mut [u32], odd: &mut [u32]) {
    let at = UNIT_POS as usize / 2;
    if UNIT_POS & 1 == 0 {
        even[at] = 0;
    } else {
        odd[at] = 1;
    }
}

#[test]
fn the_report_names_the_buffer_that_was_overrun() {
    let emulator = Emulator::new(Arch::Gfx942);
    let found = faults(&emulator, 31, |client, odd| {
        store_to_either::launch(client, ONE, threads(64), arg(&client.empty(128)), odd);
    });
    let access = write(unit(&emulator, 63));
    assert_eq!(found, [overrun(buffer(1), 124, access)]);
}
