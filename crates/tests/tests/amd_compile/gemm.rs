//! The GEMM runs on the matrix cores, and moves 16 bytes at a time.

use anyhow::{Context, Result, ensure};
use wavetile::{
    Activation, Arch, Axis, EpilogueSpec,
    Family::{Cdna1, Cdna2, Cdna3, Cdna4, Gfx125, Rdna2, Rdna3, Rdna4},
    Format::{Bf16, E4m3, F16, F32},
    Output, Target, Tiling,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_inspect::{
    compile::{Disassembly, Instruction, Kind, placeholder},
    main_loop::Loop,
};
use wavetile_kernels::Gemm;

use crate::Kernel;

const SIDE: usize = 4096;
const BLOCKS: usize = SIDE / 128;

pub fn kernels() -> [Kernel; 6] {
    let fused = Kernel::new("gemm_bf16_with_bias_gelu_and_fp8_blocks", |client| {
        let [a, b, d] = [Bf16, Bf16, E4m3].map(|format| placeholder(client, format, &[SIDE; 2]));
        let (scales, scheme) = (
            placeholder(client, F32, &[SIDE, BLOCKS])?,
            Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?,
        );
        let epilogue = EpilogueSpec::new(Output::quantized(&QuantizedTensor::new(
            &d?, &scales, scheme,
        )?))
        .bias(Axis::Columns, &placeholder(client, Bf16, &[SIDE])?)
        .activation(Activation::GeluTanh);
        Ok(Gemm::new(&a?, &b?.transpose()?).launch(client, &epilogue)?)
    });
    let transposed =
        Kernel::new("gemm_f16_with_k_across_the_rows", |client| {
            let [a, b, d] = [F16; 3].map(|format| placeholder(client, format, &[SIDE; 2]));
            Ok(Gemm::new(&a?.transpose()?, &b?)
                .launch(client, &EpilogueSpec::new(Output::new(&d?)))?)
        });
    let scaled = Kernel::new("gemm_e4m3_with_block_scales", |client| {
        let [a, b] = [Block::ROW_128, Block::SQUARE_128].map(|block| {
            QuantizedTensor::empty(
                client,
                Scheme::new(E4m3, block, Recipe::DEFAULT)?,
                &[SIDE; 2],
            )
        });
        let (b, d) = (b?, placeholder(client, Bf16, &[SIDE; 2])?);
        // B is stored N x K, and its scales K x N.
        let b = QuantizedTensor::new(&b.codes().transpose()?, b.scales(), b.scheme())?;
        Ok(Gemm::quantized(&a?, &b).launch(client, &EpilogueSpec::new(Output::new(&d)))?)
    });
    let widened = Kernel::new("gemm_bf16_on_e4m3_weights", |client| {
        let [a, b, d] =
            [Bf16, E4m3, Bf16].map(|format| placeholder(client, format, &[2 * SIDE; 2]));
        let tiling = Tiling::new(&Target::of(client)?, [Bf16, E4m3]);
        Ok(Gemm::new(&a?, &b?.transpose()?)
            .tiled(tiling)
            .launch(client, &EpilogueSpec::new(Output::new(&d?)))?)
    });
    // These would spill with the large tile. Like every kernel here, they must use no scratch memory.
    let [ocp, huge] = [
        ("gemm_widens_a_large_e4m3_product", E4m3, 2 * SIDE),
        ("gemm_with_64_bit_addresses", Bf16, 10 * SIDE),
    ]
    .map(|(name, format, side)| {
        let launch = move |client: &_| {
            let [a, b, d] = [format, format, Bf16].map(|it| placeholder(client, it, &[side; 2]));
            let spec = EpilogueSpec::new(Output::new(&d?));
            Ok(Gemm::new(&a?, &b?.transpose()?).launch(client, &spec)?)
        };
        Kernel::new(name, launch).only_where(|arch| arch.family() == Cdna3)
    });
    [
        ocp,
        huge,
        // This kernel decodes fp8 from registers above v127. hipRTC 6 cannot encode the low half of
        // such a register.
        widened
            .only_where(|arch| arch.family() == Rdna4)
            .expecting(|arch, code| {
                ensure!(code.count("v_cvt_pk_f32_fp8") > 0, "it decodes no fp8");
                multiplies_by(arch, code, "bf16")
            }),
        fused.expecting(|arch, code| {
            // The scales take 4 bytes, and the codes 16.
            moves_only(code.global_stores(), &[4, 16])?;
            multiplies_by(arch, code, "bf16")
        }),
        transposed.expecting(|arch, code| {
            moves_only(code.global_loads(), &[16])?;
            moves_only(code.global_stores(), &[16])?;
            if arch.family() == Cdna4 {
                transposes_as_it_reads(code)?;
            }
            multiplies_by(arch, code, "f16")
        }),
        // The families that have no OCP fp8 instructions widen the operands.
        scaled.expecting(|arch, code| {
            // Prefetching the scales and sharing them by shuffles would take up to 50 more registers.
            ensure!(code.count("ds_bpermute") == 0, "it shuffles its scales");
            match arch.family() {
                Cdna4 => multiplies_by(arch, code, "f8f6f4"),
                Rdna4 | Gfx125 => multiplies_by(arch, code, "fp8_fp8"),
                Cdna1 => multiplies_by(arch, code, "f16"),
                _ => multiplies_by(arch, code, "bf16"),
            }
        }),
    ]
}

/// There is an access of each of the `expected` widths, and of no other.
pub fn moves_only(mut widths: Vec<usize>, expected: &[usize]) -> Result<()> {
    widths.sort_unstable();
    widths.dedup();
    ensure!(
        widths == expected,
        "it moves {widths:?} bytes, not {expected:?}"
    );
    Ok(())
}

/// The main loop loads straight to LDS, and its transposing reads do not wait for all those loads.
fn transposes_as_it_reads(code: &Disassembly) -> Result<()> {
    let main = Loop::main(code).context("it has no loop")?;
    let is_transposing = |it: &&Instruction| it.to_string().contains("ds_read_b64_tr_b16");
    let reads = main.instructions.iter().filter(is_transposing).count();
    ensure!(
        reads > 0 && reads == main.count(Kind::LdsRead) && main.count(Kind::LdsWrite) == 0,
        "its main loop has {reads} transposing reads, and other accesses to LDS"
    );
    ensure!(main.waits_for_all_loads() == 0, "it waits for all loads");
    Ok(())
}

fn multiplies_by(arch: Arch, code: &Disassembly, operands: &str) -> Result<()> {
    let depth = match (arch.family(), operands) {
        (_, "f8f6f4") => 128,
        (Gfx125, "fp8_fp8") => 64,
        (Cdna4 | Gfx125, _) => 32,
        _ => 16,
    };
    let name = match arch.family() {
        Rdna2 => "v_fma".into(),
        Cdna1 if operands == "bf16" => "v_fma".into(),
        Cdna1 | Cdna2 => format!("v_mfma_f32_16x16x{depth}{operands}"),
        Cdna3 | Cdna4 => format!("v_mfma_f32_16x16x{depth}_{operands}"),
        Rdna3 | Rdna4 | Gfx125 => format!("v_wmma_f32_16x16x{depth}_{operands}"),
        _ => anyhow::bail!("{arch} is not AMD's"),
    };
    ensure!(code.count("v_dot") == 0, "v_dot2 rounds in its own way");
    ensure!(code.count(&name) > 0, "{name} is missing");
    Ok(())
}
