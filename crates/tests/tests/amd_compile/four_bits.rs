//! The GEMM on four-bit weights does not spill, and on gfx950 it uses the scaled instructions.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    Arch, EpilogueSpec,
    Family::{Cdna3, Cdna4, Rdna3, Rdna4},
    Format::{self, Bf16, E2m1, E4m3, F16, I4},
    Output, Overflow,
    quant::{Block, QuantizedTensor, Scheme},
};
use wavetile_inspect::{
    compile::{Disassembly, Kind, placeholder},
    main_loop::Loop,
};
use wavetile_kernels::{Gemm, convert, quantize};

use crate::Kernel;

const SIDE: usize = 4096;
const DECODE: &str = "v_cvt_scalef32_pk_f32_fp4";

pub fn kernels() -> Vec<Kernel> {
    let mut kernels = vec![quantizer(), widening(Bf16), widening(F16)];
    for rows in [16, SIDE] {
        kernels.extend([
            on_weights("mxfp4", E2m1, Block::MX, rows),
            on_weights("nvfp4", E2m1, Block::NV, rows),
            on_weights("int4", I4, Block::ROW_128, rows),
        ]);
    }
    kernels.extend([
        on_mx([E2m1, E2m1], " cbsz:4 blgp:4"),
        on_mx([E4m3, E2m1], " blgp:4"),
        on_mx([E4m3, E4m3], ""),
    ]);
    kernels
}

fn tensor(client: &Client, format: Format, block: Block, rows: usize) -> Result<QuantizedTensor> {
    let scheme = Scheme::usual(format, block)?;
    let scheme = if format.is_integer() {
        scheme.with_zero_points()?
    } else {
        scheme
    };
    Ok(QuantizedTensor::empty(client, scheme, &[rows, SIDE])?)
}

fn launch(client: &Client, gemm: Gemm, rows: usize) -> Result<()> {
    let d = placeholder(client, Bf16, &[rows, SIDE])?;
    Ok(gemm.launch(client, &EpilogueSpec::new(Output::new(&d)))?)
}

/// Checks that `convert` is the only scaled conversion in the code. LLVM also accepts these
/// instructions for chips that lack them. The disassembly then has a `.long`, which [`Disassembly`]
/// refuses.
fn has_only(code: &Disassembly, convert: Option<&str>) -> Result<()> {
    let (all, own) = (
        code.count("v_cvt_scalef32"),
        convert.map(|it| code.count(it)),
    );
    ensure!(
        own != Some(0) && all == own.unwrap_or(0),
        "it has {all} scaled converts, and {own:?} of {convert:?}"
    );
    Ok(())
}

fn on_weights(name: &str, format: Format, block: Block, rows: usize) -> Kernel {
    Kernel::new(
        &format!("gemm_of_{rows}_rows_on_{name}_weights"),
        move |client| {
            let a = placeholder(client, Bf16, &[rows, SIDE])?;
            let weights = tensor(client, format, block, SIDE)?.transpose()?;
            launch(client, Gemm::quantized_weights(&a, &weights), rows)
        },
    )
    .only_where(|arch| matches!(arch.family(), Cdna3 | Cdna4 | Rdna3 | Rdna4))
    .expecting(move |arch, code| {
        has_only(
            code,
            ((arch.family(), format) == (Cdna4, E2m1)).then_some(DECODE),
        )
    })
}

/// Every matrix instruction is the scaled one, whose text ends in these `modifiers` or has none.
fn on_mx(formats: [Format; 2], modifiers: &'static str) -> Kernel {
    Kernel::new(
        &format!("gemm_of_mx_{}_and_mx_{}", formats[0], formats[1]),
        move |client| {
            let [a, b] = formats.map(|format| tensor(client, format, Block::MX, SIDE));
            launch(client, Gemm::quantized(&a?, &b?.transpose()?), SIDE)
        },
    )
    .only_on(Arch::Gfx950)
    .expecting(move |_, code| {
        let main = Loop::main(code).context("it has no loop")?;
        // The selectors of zero pick the low byte of each scale.
        let ending = format!("op_sel_hi:[0,0,0]{modifiers}");
        let is_scaled = |text: &str| {
            text.starts_with("v_mfma_scale_f32_16x16x128_f8f6f4")
                && text.ends_with(&ending)
                && !text.contains("op_sel:")
        };
        let scaled = main
            .instructions
            .iter()
            .filter(|it| is_scaled(it.text()))
            .count();
        ensure!(
            scaled > 0 && scaled == main.count(Kind::Matrix),
            "only {scaled} end in `{ending}`"
        );
        ensure!(main.waits_for_all_loads() == 0, "it waits for all loads");
        has_only(code, None)
    })
}

fn widening(to: Format) -> Kernel {
    Kernel::new(&format!("e2m1_to_{to}"), move |client| {
        let [from, to] = [E2m1, to].map(|format| placeholder(client, format, &[SIDE; 2]));
        Ok(convert(client, &from?, &to?, Overflow::Saturate)?)
    })
    .only_on(Arch::Gfx950)
    .expecting(move |_, code| has_only(code, Some(&format!("v_cvt_scalef32_pk_{to}_fp4"))))
}

fn quantizer() -> Kernel {
    Kernel::new("bf16_to_mxfp4", |client| {
        let source = placeholder(client, Bf16, &[SIDE; 2])?;
        Ok(quantize(
            client,
            &source,
            &tensor(client, E2m1, Block::MX, SIDE)?,
        )?)
    })
    .only_on(Arch::Gfx950)
    .expecting(|_, code| has_only(code, Some("v_cvt_scalef32_pk_fp4_f32")))
}
