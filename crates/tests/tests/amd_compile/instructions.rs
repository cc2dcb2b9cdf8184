//! Each of wavetile's own instructions becomes the one that it names.

use anyhow::ensure;
use wavetile::{Arch, isa::MatrixInstruction};

use crate::{Kernel, every_instruction};

pub fn kernel() -> Kernel {
    let launch = |client: &_| Ok(every_instruction::launch(client)?);
    Kernel::new("every_instruction", launch).expecting(|arch, code| {
        let everywhere = "v_perm_b32 v_alignbyte_b32 v_pk_max_u16 v_pk_mul_f16 v_exp_f32 v_rcp_f32";
        let converts = match arch {
            Arch::Gfx90a | Arch::Gfx1100 => "",
            _ => "v_med3 v_cvt_pk_fp8_f32 v_cvt_pk_bf8_f32 v_cvt_pk_f32_fp8 v_cvt_pk_f32_bf8",
        };
        for name in everywhere.split(' ').chain(converts.split_whitespace()) {
            ensure!(code.count(name) > 0, "{name} is missing");
        }
        // gfx90a leaves out an underscore.
        let found: Vec<_> = code.mnemonics().map(|name| name.replace('_', "")).collect();
        ensure!(
            MatrixInstruction::all(arch).count() > 0,
            "{arch} has no matrix instruction"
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
