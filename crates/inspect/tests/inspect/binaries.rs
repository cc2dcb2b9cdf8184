//! Kernels are found in every kind of container, and damage is an error that names it.

use std::io::Write;

use proptest::prelude::*;
use wavetile_inspect::{
    Error,
    binary::{DECOMPRESSION_LIMIT, kernels},
    lds::{KernelLds, Launch},
};

use crate::fixture::{bundle, code_object, host_library};

fn two_targets() -> Vec<u8> {
    bundle(&[
        ("gfx942", code_object("gfx942:xnack-", &[("a", 1000, 64)])),
        ("gfx1201", code_object("gfx1201", &[("a", 2000, 32)])),
    ])
}

const TWO_TARGETS: [&str; 2] = ["gfx942 a 64 1000", "gfx1201 a 32 2000"];

fn compressed(plain: &[u8], version: u16, zstd: bool, stated_size: u64) -> Vec<u8> {
    let stream = if zstd {
        zstd::encode_all(plain, 1).unwrap()
    } else {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };
    let length = stream.len() as u64;
    let sizes = match version {
        1 => (stated_size as u32).to_le_bytes().to_vec(),
        2 => ((24 + length) | stated_size << 32).to_le_bytes().to_vec(),
        _ => [32 + length, stated_size].map(u64::to_le_bytes).concat(),
    };
    let kind = [version, zstd.into()].map(u16::to_le_bytes).concat();
    [b"CCOB".to_vec(), kind, sizes, vec![0; 8], stream].concat()
}

fn listing(bytes: &[u8]) -> Vec<String> {
    let kernels = kernels(bytes).unwrap().into_iter();
    (kernels.map(|k| format!("{} {} {} {}", k.target, k.name, k.wave_size, k.static_lds))).collect()
}

fn refusal(bytes: &[u8]) -> String {
    kernels(bytes).unwrap_err().to_string()
}

#[test]
fn static_lds_comes_from_each_kernels_own_descriptor() {
    let object = code_object("gfx90a", &[("a", 512, 64), ("b", 65536, 64)]);
    assert_eq!(listing(&object), ["gfx90a a 64 512", "gfx90a b 64 65536"]);
}

#[test]
fn a_host_library_mixes_plain_bundles_with_every_version_of_compression() {
    let plain = two_targets();
    let mut bundles = vec![plain.clone()];
    for (version, zstd) in [1, 2, 3].into_iter().flat_map(|v| [(v, false), (v, true)]) {
        bundles.push(compressed(&plain, version, zstd, plain.len() as u64));
    }
    for bundle in &bundles {
        assert_eq!(listing(bundle), TWO_TARGETS);
    }
    assert_eq!(listing(&bundles.concat()), TWO_TARGETS.repeat(7));
    let library = host_library(".hip_fatbin", &bundles);
    assert_eq!(listing(&library), TWO_TARGETS.repeat(7));
}

#[test]
fn a_bundle_past_the_limit_or_not_of_its_stated_size_is_refused() {
    let plain = two_targets();
    let huge = kernels(&compressed(&plain, 3, true, DECOMPRESSION_LIMIT + 1));
    assert!(matches!(huge, Err(Error::BundleTooLarge { .. })));
    for stated in [100, plain.len() as u64 + 1] {
        let message = refusal(&compressed(&plain, 2, true, stated));
        assert!(message.contains(&format!("{stated} bytes")), "{message}");
    }
}

#[test]
fn a_missing_descriptor_is_named() {
    let mut object = code_object("gfx942", &[("scale", 0, 64)]);
    let symbol = object.windows(8).position(|w| w == b"scale.kd").unwrap();
    object[symbol] = b'x';
    assert!(refusal(&object).contains("`scale.kd` is missing"));
}

#[test]
fn foreign_files_and_files_without_kernels_say_which_they_are() {
    assert!(refusal(b"").contains("not an AMD code object"));
    assert!(refusal(b"#!/bin/sh").contains("not an AMD code object"));
    assert!(refusal(&host_library(".text", &[vec![1]])).contains("no .hip_fatbin"));
    assert!(refusal(&code_object("gfx942", &[])).contains("no compiled kernel"));
}

#[test]
fn every_truncation_is_refused() {
    let plain = two_targets();
    let packed = compressed(&plain, 3, true, plain.len() as u64);
    for file in [code_object("gfx942", &[("a", 0, 64)]), plain, packed] {
        for length in 0..file.len() {
            assert!(kernels(&file[..length]).is_err(), "{length} bytes");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_anywhere_is_an_error_or_a_report_that_fits_the_chip(
        hits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut file = two_targets();
        for (place, byte) in hits {
            *place.get_mut(&mut file) = byte;
        }
        for kernel in kernels(&file).unwrap_or_default() {
            let row = KernelLds::new(&kernel, Launch::default());
            prop_assert!(row.workgroups_per_cu.unwrap_or(0) * row.static_lds <= 320 << 10);
        }
    }
}
