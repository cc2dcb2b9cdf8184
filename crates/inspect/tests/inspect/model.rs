//! The conflicts and cache lines of plain CubeCL kernels, against figures that were worked out on paper.

use cubecl::prelude::*;
use wavetile::{Arch, lds::Direction};
use wavetile_inspect::{
    compile::record,
    main_loop::{Model, NotModelled},
};

const WORDS: usize = 4096;

/// Each lane reads `turns` words, each of which lies `stride` words from the neighbouring lane's.
#[cube(launch)]
fn strided(data: &mut [u32], stride: usize, turns: usize) {
    let lane = UNIT_POS as usize;
    let mut lds = Shared::<[u32]>::new_slice(WORDS);
    lds[lane] = lane as u32;
    sync_cube();
    let mut sum = 0;
    for turn in 0..turns {
        sum += lds[lane * stride + turn % 2] + data[lane * stride];
    }
    data[lane] = sum + lds[lane];
}

/// A million workgroups of one wave.
fn model(arch: Arch, stride: usize, turns: usize) -> Result<Model, NotModelled> {
    let launches = record(arch, |client| {
        // SAFETY: the buffer holds that many words.
        let data = unsafe { BufferArg::from_raw_parts(client.empty(4 * WORDS), WORDS) };
        let wave = CubeDim::new_1d(arch.info().usual_wave_size as u32);
        strided::launch(
            client,
            CubeCount::Static(1000, 1000, 1),
            wave,
            data,
            stride,
            turns,
        );
        Ok::<_, ()>(())
    });
    Model::of_launch(&launches.unwrap()[0])
}

/// These chips serve 32 lanes at a time from 32 four-byte banks, so a conflict has gcd(stride, 32) ways.
#[test]
fn conflicts_follow_the_launchs_own_stride_on_both_wave_sizes() {
    for (arch, groups) in [(Arch::Gfx942, 2), (Arch::Gfx1201, 1)] {
        for (stride, ways) in [(0, 1), (1, 1), (2, 2), (3, 1), (12, 4), (32, 32), (33, 1)] {
            let model = model(arch, stride, 5).unwrap();
            assert_eq!(model.ways_in_loops(), Some(ways), "{arch}, stride {stride}");
            let found = model
                .conflicts
                .iter()
                .map(|it| (it.class.in_loop, it.cycles));
            let expected = [(true, 5 * groups * ways), (false, groups), (false, groups)];
            assert_eq!(Vec::from_iter(found), expected);
            assert_eq!(
                (model.lds_accesses, model.lds_not_modelled, model.finished),
                (3, 0, true)
            );
        }
    }
}

/// A line has 16 words on gfx90a, and 32 on the others.
#[test]
fn a_stride_leaves_parts_of_cache_lines_unused() {
    for (arch, line) in [(Arch::Gfx90a, 16), (Arch::Gfx942, 32), (Arch::Gfx1201, 32)] {
        for (stride, touched_for_each_used) in [(0, line), (1, 1), (2, 2), (33, line)] {
            let lines = model(arch, stride, 5).unwrap().lines;
            let found = lines
                .iter()
                .map(|it| (it.class.direction, it.touched as f64 / it.used as f64));
            let expected = [
                (Direction::Load, touched_for_each_used as f64),
                (Direction::Store, 1.0),
            ];
            assert_eq!(Vec::from_iter(found), expected, "{arch}, stride {stride}");
        }
    }
}

#[test]
fn what_the_run_does_not_reach_has_no_figure() {
    let skipped = model(Arch::Gfx942, 32, 0).unwrap();
    assert_eq!(
        (skipped.ways_in_loops(), skipped.lds_not_modelled),
        (None, 1)
    );
    let endless = model(Arch::Gfx1201, 32, 1 << 31).unwrap();
    assert_eq!(
        (endless.ways_in_loops(), endless.finished),
        (Some(32), false)
    );
    for part in [
        "the start of the first workgroup",
        "not modelled: 1 of the source's 3",
    ] {
        assert!(endless.to_string().contains(part), "{endless}");
    }
}

#[test]
fn a_kernel_that_leaves_its_lds_is_not_modelled_and_the_fault_is_named() {
    let reason = model(Arch::Gfx942, 100, 1).unwrap_err().to_string();
    assert!(reason.contains("LDS allocation 0"), "{reason}");
}
