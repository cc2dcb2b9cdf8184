//! Outputs whose scale blocks span several waves or a whole tile, under every schedule.

use wavetile::{
    Arch, EpilogueSpec, Format, Output, Overflow, TensorView,
    half::bf16,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_emu::Emulator;
use wavetile_kernels::{Gemm, convert};

/// Every sum is twice the greatest value of e4m3, so every computed scale is 2.
const K: usize = 896;
const GREATEST_CODE: u8 = 0x7e;

fn check(arch: Arch, lengths: [usize; 2], block: Block, tuning: &str) {
    check_with(arch, lengths, block, [Format::Bf16; 2], Some(tuning));
}

fn check_with(
    arch: Arch,
    [m, n]: [usize; 2],
    block: Block,
    formats: [Format; 2],
    tuning: Option<&str>,
) {
    let client = Emulator::new(arch).client();
    let ones = |rows, format| {
        let wide = TensorView::from_slice(&client, &vec![bf16::ONE; rows * K], &[rows, K]).unwrap();
        let ones = TensorView::empty(&client, format, &[rows, K]).unwrap();
        convert(&client, &wide, &ones, Overflow::Saturate).unwrap();
        ones
    };
    let (a, b) = (
        ones(m, formats[0]),
        ones(n, formats[1]).transpose().unwrap(),
    );
    let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT).unwrap();
    let d = QuantizedTensor::empty(&client, scheme, &[m, n]).unwrap();
    let mut gemm = Gemm::new(&a, &b);
    if let Some(tuning) = tuning {
        let workspace = TensorView::empty(&client, Format::U8, &[1 << 16]).unwrap();
        gemm = gemm
            .with_workspace(&workspace)
            .tuned(tuning.parse().unwrap());
    }
    gemm.launch(&client, &EpilogueSpec::new(Output::quantized(&d)))
        .unwrap_or_else(|error| panic!("`{block}` of {formats:?}: {error}"));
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
                "tile=16x64,waves=1x4,depth=32,stages=2,parts=2",
            );
        }
    }
}

#[test]
fn a_split_gemm_moves_a_tile_that_is_larger_than_lds() {
    let tuning = "tile=256x64,waves=2x2,depth=32,stages=2,parts=2";
    check(Arch::Gfx942, [16, 16], Block::Of(256, 1), tuning);
}

#[test]
fn the_default_tiling_grows_to_hold_long_blocks() {
    use Format::{Bf16, E4m3};
    for formats in [[Bf16; 2], [E4m3; 2], [Bf16, E4m3], [E4m3, Bf16]] {
        for block in [
            Block::Of(1, 256),
            Block::Of(256, 1),
            Block::Of(1, 512),
            Block::Row,
        ] {
            check_with(Arch::Sm90, [16, 240], block, formats, None);
        }
    }
}

#[test]
fn the_default_tiling_nests_with_supplied_blocks_of_96() {
    let client = Emulator::new(Arch::Sm90).client();
    let a = TensorView::from_slice(&client, &vec![bf16::ONE; 112 * K], &[112, K]).unwrap();
    let scheme = Scheme::new(Format::E4m3, Block::Of(96, 96), Recipe::DEFAULT).unwrap();
    let codes = TensorView::empty(&client, Format::E4m3, &[112, 112]).unwrap();
    let scales = TensorView::from_slice(&client, &[4.0_f32; 4], &[2, 2]).unwrap();
    let d = QuantizedTensor::new(&codes, &scales, scheme).unwrap();
    let gemm = Gemm::new(&a, &a.transpose().unwrap());
    gemm.launch(&client, &EpilogueSpec::new(Output::scaled(&d)))
        .unwrap();
    assert_eq!(
        codes.to_vec::<f32>(&client).unwrap(),
        vec![224.0; 112 * 112]
    );
}
