//! Outputs whose blocks of scales reach across waves, or across a whole tile, under every schedule.

use wavetile::{
    Arch, EpilogueSpec, Format, Output, TensorView,
    half::bf16,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_emu::Emulator;
use wavetile_kernels::Gemm;

/// Every sum is twice the greatest value of e4m3, so every computed scale is 2.
const K: usize = 896;
const GREATEST_CODE: u8 = 0x7e;

fn check(arch: Arch, [m, n]: [usize; 2], block: Block, tuning: &str) {
    let client = Emulator::new(arch).client();
    let ones = |rows| TensorView::from_slice(&client, &vec![bf16::ONE; rows * K], &[rows, K]);
    let (a, b) = (ones(m).unwrap(), ones(n).unwrap().transpose().unwrap());
    let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT).unwrap();
    let d = QuantizedTensor::empty(&client, scheme, &[m, n]).unwrap();
    Gemm::new(&a, &b)
        .with_workspace(&TensorView::empty(&client, Format::U8, &[1 << 16]).unwrap())
        .tuned(tuning.parse().unwrap())
        .launch(&client, &EpilogueSpec::new(Output::quantized(&d)))
        .unwrap();
    let codes = d.codes().with_format(Format::U8).unwrap();
    assert_eq!(
        codes.to_vec::<u8>(&client).unwrap(),
        vec![GREATEST_CODE; m * n]
    );
    let scales = d.scales().to_vec::<f32>(&client).unwrap();
    assert_eq!(
        scales,
        vec![2.0; block.scale_lengths(&[m, n]).iter().product()]
    );
}

#[test]
fn a_cluster_beside_a_single_tile_keeps_the_scales_of_whole_rows_and_columns() {
    for (block, cluster) in [(Block::Row, "1x2"), (Block::Column, "2x1")] {
        let tuning = format!("tile=64x64,waves=4x1,depth=64,stages=2,cluster={cluster}");
        check(Arch::Sm90, [48, 48], block, &tuning);
    }
}

#[test]
fn streamed_stores_leave_lds_for_blocks_that_cross_waves() {
    let tuning = "tile=128x256,waves=8x1,depth=64,stages=4";
    check(Arch::Sm90, [16, 16], Block::Of(128, 1), tuning);
}

#[test]
fn a_split_gemm_computes_the_scales_of_whole_rows_and_columns() {
    for arch in [Arch::Gfx942, Arch::Sm90] {
        for block in [Block::Row, Block::Column, Block::Tensor] {
            check(
                arch,
                [12, 144],
                block,
                "tile=16x256,waves=1x4,depth=32,stages=2,parts=2",
            );
        }
    }
}

#[test]
fn a_split_gemm_moves_a_tile_that_is_larger_than_lds() {
    let tuning = "tile=256x64,waves=2x2,depth=32,stages=2,parts=2";
    check(Arch::Gfx942, [16, 16], Block::Of(256, 1), tuning);
}
