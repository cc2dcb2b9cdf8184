//! Each of wavetile's own instructions compiles to the hardware instruction that it names.

use anyhow::ensure;
use wavetile::{Family, isa::MatrixInstruction};

use crate::{Kernel, every_instruction};

pub fn kernel() -> Kernel {
    let launch = |client: &_| Ok(every_instruction::launch(client)?);
    Kernel::new("every_instruction", launch).expecting(|arch, code| {
        let everywhere = "v_perm_b32 v_alignbyte_b32 v_pk_max_u16 v_pk_mul_f16 v_exp_f32 v_rcp_f32";
        let converts = match arch.family() {
            Family::Cdna1 | Family::Cdna2 | Family::Rdna2 | Family::Rdna3 => "",
            _ => "v_med3 v_cvt_pk_fp8_f32 v_cvt_pk_bf8_f32 v_cvt_pk_f32_fp8 v_cvt_pk_f32_bf8",
        };
        for name in everywhere.split(' ').chain(converts.split_whitespace()) {
            ensure!(code.count(name) > 0, "{name} is missing");
        }
        // The mnemonics of CDNA 1 and 2 have one underscore fewer.
        let found: Vec<_> = code.mnemonics().map(|name| name.replace('_', "")).collect();
        ensure!(
            (MatrixInstruction::all(arch).count() > 0) == (arch.family() != Family::Rdna2),
            "only RDNA 2 has no matrix instruction"
        );
        for matrix in MatrixInstruction::all(arch) {
            let name = matrix.name().replace('_', "");
            ensure!(
                found.iter().any(|found| found.starts_with(&name)),
                "{matrix} is missing"
            );
        }
        Ok(())
    })
}
