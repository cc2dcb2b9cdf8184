//! Loads from LDS in which the lanes of a wave exchange what they read: NVIDIA's `ldmatrix`, and
//! gfx950's transposing reads.

use cubecl::prelude::*;
use pliron::value::Value;
use wavetile_layout::atom::{CopyInstruction, CopyKind};

use super::{Run, Transfer, pairs::Pairs};
use crate::{
    Axis, Distribution,
    algebra::{
        arch,
        emit::{emitter::Emitter, index::Index, wave, words},
        memory::{HalfChunk, load_matrices, load_transposed, view::ViewExpand},
    },
};

impl Transfer {
    /// Loads a tile's words with one of these instructions. Returns `None` unless the device has
    /// one that fits the view and the distribution.
    ///
    /// The instructions need every lane of the wave to be active. A wave that has diverged at a
    /// branch uses the `plain` loads instead.
    pub fn load_matrices(
        emitter: &Emitter<'_>,
        view: &ViewExpand,
        origin: &[Index],
        distribution: Distribution,
        plain: impl FnOnce(&Emitter<'_>) -> Vec<Value>,
    ) -> Option<Vec<Value>> {
        view.memory.lds_place()?;
        if view.format.is_packed() {
            let pairs =
                Pairs::of(emitter, view, origin, distribution).filter(Pairs::is_in_order)?;
            let Transfer {
                view,
                origin,
                placement,
                ..
            } = &pairs.bytes;
            return Self::load_matrices(emitter, view, origin, placement.distribution, plain);
        }
        let (scope, mut axes) = (emitter.scope, Axis::BOTH.into_iter());
        let axis = axes.find(|&axis| view.is_contiguous(axis))?;
        let (copy, addressed) =
            CopyInstruction::for_load(&*arch::target(scope)?, &distribution, view.format, axis)?;
        let rows = Transfer::new(emitter, view, origin, addressed);
        (rows.aligned == copy.bytes && rows.edges == [None; 2]).then_some(())?;
        let is_whole = wave::is_whole(scope, distribution.workgroup().wave_size);
        let load = |emitter: &Emitter<'_>| {
            let firsts = (0..rows.run_bytes()).step_by(copy.bytes);
            let offsets = |run: &Run| Vec::from_iter(firsts.clone().map(|it| run.offset.plus(it)));
            let load = |offset| rows.load_exchanged(emitter, copy, offset);
            rows.runs.iter().flat_map(offsets).flat_map(load).collect()
        };
        let count = rows.runs.len() * rows.run_bytes() / words::WORD;
        Some(emitter.choose(is_whole, count, load, plain))
    }

    /// Emits one instruction, to which each lane passes its own `offset`, and returns the words
    /// that the lane receives.
    fn load_exchanged(
        &self,
        emitter: &Emitter<'_>,
        copy: CopyInstruction,
        offset: Index,
    ) -> Vec<Value> {
        let scope = emitter.scope;
        let loaded = match copy.kind {
            CopyKind::LoadMatrices { transposed } => {
                let row = self.chunk(emitter, offset);
                load_matrices::expand(scope, &row, copy.bytes / words::WORD, transposed)
            }
            CopyKind::LoadTransposed { bits } => {
                let address = self.memory.address(emitter, offset);
                let row =
                    (self.memory).pointer(emitter, address, HalfChunk::__expand_as_type(scope));
                load_transposed::expand(scope, &row.into(), bits)
            }
            kind => unreachable!("{kind:?} is no load from LDS"),
        };
        words::values(scope, &loaded)
    }
}
