//! The convert kernels move 16 bytes at a time.

use anyhow::{Result, ensure};
use wavetile::{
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
    .expecting(move |_, code| accesses_are_wide(code, from, to))
}

/// The wider format moves 16 bytes a lane, and the narrower at least as many elements.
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
