//! The ready attention does not spill, and keeps its softmax weights in the lanes that computed them.

use anyhow::ensure;
use wavetile::{
    Arch, Family,
    Format::{self, Bf16, E4m3, F16, I32},
    isa::MatrixInstruction,
};
use wavetile_inspect::compile::placeholder;
use wavetile_kernels::Attention;

use crate::Kernel;

pub fn kernels() -> Vec<Kernel> {
    vec![
        causal(Bf16, 128).only_where(|arch| multiplies(arch, Bf16)),
        causal(F16, 128).only_on(Arch::Gfx908),
        causal(F16, 64).only_where(|arch| matches!(arch, Arch::Gfx942 | Arch::Gfx1201)),
        decode(1, Bf16).only_where(|arch| matches!(arch, Arch::Gfx1100 | Arch::Gfx1201)),
        decode(1, E4m3).only_where(|arch| matches!(arch, Arch::Gfx942 | Arch::Gfx1201)),
        decode(16, Bf16).only_on(Arch::Gfx1100),
    ]
}

fn multiplies(arch: Arch, format: Format) -> bool {
    MatrixInstruction::all(arch).any(|it| it.formats == [format; 2])
}

/// A few `queries` on a paged cache.
fn decode(queries: usize, cache: Format) -> Kernel {
    Kernel::new(
        &format!("attention_of_{queries}_on_{cache}_pages"),
        move |client| {
            let [q, result] = [(); 2].map(|()| placeholder(client, Bf16, &[64, 32, queries, 128]));
            let [k, v] = [(); 2].map(|()| placeholder(client, cache, &[4096, 16, 8, 128]));
            let (table, lengths) = (
                placeholder(client, I32, &[64, 64])?,
                placeholder(client, I32, &[64])?,
            );
            let attention = Attention::new(&q?, &k?, &v?).paged(&table, &lengths);
            Ok(attention.launch(client, &result?)?)
        },
    )
}

fn causal(format: Format, depth: usize) -> Kernel {
    let kernel = Kernel::new(&format!("attention_{format}_{depth}"), move |client| {
        let [q, k, v, result] =
            [32, 8, 8, 32].map(|heads| placeholder(client, format, &[1, heads, 4096, depth]));
        Ok(Attention::new(&q?, &k?, &v?)
            .causal()
            .launch(client, &result?)?)
    });
    kernel.expecting(|arch, code| {
        // A row's maximum and its sum each need one exchange between the halves of a wave. On RDNA 3,
        // the softmax weights need exchanges too.
        let moves = code.count("ds_bpermute");
        ensure!(
            moves <= 2 || arch.family() == Family::Rdna3,
            "{moves} moves between lanes"
        );
        ensure!(
            code.count("v_mfma") + code.count("v_wmma") > 0,
            "no matrix instruction"
        );
        Ok(())
    })
}
