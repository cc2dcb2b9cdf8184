//! The convert kernels move 16 bytes at a time, and use a chip's conversion instructions where it has
//! them.

use anyhow::{Result, ensure};
use wavetile::{
    Arch,
    Family::{Cdna3, Cdna4, Gfx125, Rdna4},
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    Overflow,
};
use wavetile_inspect::compile::{Disassembly, placeholder};

use crate::Kernel;

pub fn kernels() -> [Kernel; 7] {
    [
        kernel(Bf16, E4m3, false),
        kernel(Bf16, E4m3Fnuz, false),
        kernel(E4m3, Bf16, false),
        kernel(E5m2Fnuz, F32, false),
        kernel(F32, Bf16, false),
        kernel(F16, E5m2, true),
        kernel(E4m3, E4m3, true),
    ]
}

fn kernel(from: Format, to: Format, transposed: bool) -> Kernel {
    let name = format!(
        "{from}_to_{to}{}",
        if transposed { "_transposed" } else { "" }
    );
    Kernel::new(&name, move |client| {
        let source = placeholder(client, from, &[2048, 2048])?;
        let source = if transposed {
            source.transpose()?
        } else {
            source
        };
        let destination = placeholder(client, to, &[2048, 2048])?;
        Ok(wavetile_kernels::convert(
            client,
            &source,
            &destination,
            Overflow::Saturate,
        )?)
    })
    .expecting(move |arch, code| {
        accesses_are_wide(code, from, to)?;
        converts_are_the_chips(arch, code, from, to)
    })
}

/// Each lane moves 16 bytes of the wider format at a time, and at least as many elements of the
/// narrower.
fn accesses_are_wide(code: &Disassembly, from: Format, to: Format) -> Result<()> {
    for (format, widths) in [(from, code.global_loads()), (to, code.global_stores())] {
        let least = 16 * format.bytes() / from.bytes().max(to.bytes());
        let narrowest = widths.iter().min();
        ensure!(
            narrowest >= Some(&least),
            "{format} moves in {widths:?} bytes, not {least}"
        );
    }
    Ok(())
}

fn converts_are_the_chips(arch: Arch, code: &Disassembly, from: Format, to: Format) -> Result<()> {
    let has_fp8 = matches!(arch.family(), Cdna3 | Cdna4 | Rdna4 | Gfx125) && from != to;
    let fp8 = |format, [e4m3, e5m2]: [&'static str; 2]| match format {
        E4m3 | E4m3Fnuz if has_fp8 => Some(e4m3),
        E5m2 | E5m2Fnuz if has_fp8 => Some(e5m2),
        _ => None,
    };
    let encodes = ["v_cvt_pk_fp8_f32", "v_cvt_pk_bf8_f32"];
    let decodes = ["v_cvt_pk_f32_fp8", "v_cvt_pk_f32_bf8"];
    for (format, instructions) in [(to, encodes), (from, decodes)] {
        // For the fp8 family that is not the chip's own, a kernel may use the instruction with a
        // correction, or not use it.
        let is_own = matches!(format, E4m3Fnuz | E5m2Fnuz) == (arch.family() == Cdna3);
        for instruction in instructions {
            let fits = fp8(format, instructions) == Some(instruction);
            let count = code.count(instruction);
            ensure!(
                count == 0 || fits,
                "{count} of {instruction} have no place here"
            );
            ensure!(count > 0 || !(fits && is_own), "{instruction} is missing");
        }
    }
    if (from, to) == (F32, Bf16) {
        let count = code.count("v_cvt_pk_bf16_f32");
        let expected = matches!(arch.family(), Cdna4);
        ensure!((count > 0) == expected, "{count} of v_cvt_pk_bf16_f32");
    }
    Ok(())
}
