//! Gathers CubeCL's own matrix accumulators, whose layouts are opaque, into a tile.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout, MmaDefinition},
    frontend::slice::from_raw_parts,
    ir::types::ArrayType,
    prelude::*,
};

use super::{contents::Contents, place::Place};
use crate::{
    Distribution, Format, Lds, LdsLayout, Tile, ViewExpand, WIDEST_ACCESS,
    algebra::emit::{emitter::Emitter, index::Index, words::WORD},
};

/// A row is one vector longer than its elements, so that rows start in different banks.
const PADDING: usize = WIDEST_ACCESS / WORD;

kernel_type! {
    /// A tile of f32 in LDS, padded and not swizzled, that waves fill with `cmma` or
    /// `MmaDefinition` accumulators. [`tile`](Self::tile) then gives it to an
    /// [`Epilogue`](crate::Epilogue).
    ///
    /// If the whole result does not fit in LDS, fill and store it one part at a time.
    Fragments => FragmentsExpand {
        view: ViewExpand,
        held: Distribution,
    }
}

impl IntoMut for FragmentsExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl Fragments {
    /// The LDS that a tile of `shape` takes.
    pub const fn bytes(shape: [usize; 2]) -> usize {
        shape[0]
            .saturating_mul(shape[1].saturating_add(PADDING))
            .saturating_mul(WORD)
    }
}

#[cube]
impl Fragments {
    /// Borrows `lds` for a tile of the distribution `held`, such as `plan.raked(16 / output bytes)`.
    /// It waits at a barrier until the workgroup has finished with `lds`.
    pub fn new(lds: &Lds, #[comptime] held: Distribution) -> Fragments {
        intrinsic!(|scope| {
            let layout = LdsLayout::padded(Format::F32, held.shape(), PADDING);
            sync_cube::expand(scope);
            let view =
                lds.__expand_view_method(scope, layout.expect("a distribution's shape is small"));
            view.check_not_awaited(scope);
            FragmentsExpand { view, held }
        })
    }

    /// Stores a wave's `matrix` of `shape` with its corner at `row` and `column`, by `cmma::store`.
    /// The corner must be a multiple of the shape. A matrix that is not wholly inside the tile is
    /// skipped.
    pub fn put_cmma(
        &mut self,
        matrix: &Matrix<f32>,
        #[comptime] shape: [usize; 2],
        row: usize,
        column: usize,
    ) {
        intrinsic!(
            |scope| self.at(scope, [row, column], shape, |emitter, address| {
                let (scope, stride) = (emitter.scope, self.held.shape()[1] + PADDING);
                let length = shape[0].saturating_sub(1) * stride + shape[1];
                let floats = ArrayType::get(scope.ctx(), f32::__expand_as_type(scope), length);
                let floats = self.view.memory.pointer(emitter, address, floats.into());
                let mut slice = from_raw_parts::<f32>(scope, floats, 0.into(), length.into());
                cmma::store::expand(
                    scope,
                    &mut slice,
                    matrix,
                    (stride as u32).into(),
                    MatrixLayout::RowMajor,
                );
            })
        )
    }

    /// Stores the accumulator `registers` of a wave's `definition` with their corner at `row` and
    /// `column`, each where `position_of_nth` says. Elements outside the tile are skipped.
    pub fn put_mma<A: Scalar, B: Scalar, N: Size>(
        &mut self,
        definition: &MmaDefinition<A, B, f32>,
        registers: &Array<Vector<f32, N>>,
        row: usize,
        column: usize,
    ) {
        let size = definition.vector_size(MatrixIdent::Accumulator);
        #[unroll]
        for nth in 0..definition.elems_per_lane(MatrixIdent::Accumulator) {
            let (down, across) =
                definition.position_of_nth(UNIT_POS_PLANE, nth as u32, MatrixIdent::Accumulator);
            let value = registers[nth / size].extract(comptime!(nth % size));
            self.put(value, row + down as usize, column + across as usize);
        }
    }

    fn put(&mut self, value: f32, row: usize, column: usize) {
        intrinsic!(|scope| {
            let bits = u32::__expand_reinterpret(scope, value).value(scope);
            self.at(scope, [row, column], [1, 1], |emitter, address| {
                self.view.memory.store(emitter, address, WORD, &[bits])
            });
        })
    }

    /// Loads the whole tile, after every wave has stored its part. This call places a barrier
    /// before and after the load.
    pub fn tile(&self) -> Tile {
        intrinsic!(|scope| {
            sync_cube::expand(scope);
            let tile = self
                .view
                .__expand_first_window_method(scope, self.held)
                .__expand_load_method(scope);
            sync_cube::expand(scope);
            Contents {
                places: [Place::Lost; 2],
                ..tile.read(scope)
            }
            .tile(scope)
            .known_as(tile.history)
        })
    }
}

impl FragmentsExpand {
    /// Calls `store` with the address of `corner`, if a block of `shape` fits there.
    fn at(
        &self,
        scope: &Scope,
        corner: [NativeExpand<usize>; 2],
        shape: [usize; 2],
        store: impl FnOnce(&Emitter<'_>, Index),
    ) {
        let (emitter, corner) = (
            Emitter::new(scope),
            corner.map(|number| Index::of(scope, number)),
        );
        let [rows, columns] = [0, 1].map(|axis| {
            let starts = (self.held.shape()[axis] + 1).saturating_sub(shape[axis]);
            emitter.less(corner[axis], starts.into())
        });
        emitter.when(emitter.both(rows, columns), |emitter| {
            store(
                emitter,
                self.view
                    .memory
                    .address(emitter, self.view.locate(emitter, &corner).0),
            );
        });
    }
}
