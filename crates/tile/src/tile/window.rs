//! Windows: a tile-shaped part of a view, which loads, stores and moves.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    contents::{Contents, History, Tile, TileExpand},
    place::Place,
};
use crate::{
    Axis, Distribution, Format, Overflow,
    algebra::{
        arch::{agreement, build::refuse},
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
            words,
        },
        memory::{
            edge::Edges,
            origin::OriginExpand,
            position::Position,
            space::Space,
            transfer::{Combine, Ownership, Transfer},
            view::ViewExpand,
        },
    },
};
use crate::{Origin, View, sync_operands};

kernel_type! {
    /// A tile-shaped part of a [`View`](crate::View), spread over the workgroup by a
    /// [`Distribution`].
    ///
    /// A window may extend past any of the view's four edges, or lie wholly outside the view. It
    /// accesses no memory outside the view, and it chooses the widest safe access itself. All lanes
    /// of a wave must reach a store together, because they exchange bytes if the rows are
    /// misaligned.
    Window => WindowExpand {
        pub(super) view: ViewExpand,
        pub(super) distribution: Distribution,
        position: Position,
    }
}

#[cube]
impl View {
    /// The window that covers the last two axes from `origin` on, in the shape of `distribution`.
    pub fn window(&self, #[comptime] distribution: Distribution, origin: &Origin) -> Window {
        intrinsic!(|scope| WindowExpand::new(scope, self, distribution, origin))
    }

    /// The window at the view's first element.
    pub fn first_window(&self, #[comptime] distribution: Distribution) -> Window {
        intrinsic!(|scope| WindowExpand::new(scope, self, distribution, &OriginExpand::zero(scope)))
    }
}

#[cube]
impl Window {
    /// Loads the window's elements, in the view's format. Elements outside the view are zero, and
    /// reductions skip them.
    pub fn load(&self) -> Tile {
        intrinsic!(|scope| self
            .load(scope, false)
            .tile(scope)
            .known_as(History::Loaded))
    }

    /// Loads the window's elements, and converts them to `format`.
    pub fn load_as(&self, #[comptime] format: Format) -> Tile {
        intrinsic!(|scope| {
            let loaded = self.load(scope, false);
            loaded
                .converted(scope, format, Overflow::default())
                .noted_as_loaded(scope)
                .tile(scope)
                .known_as(History::Loaded)
        })
    }

    /// Loads a transposed tile. The tile's element (row, column) comes from (column, row), counted
    /// from the window's origin. For example, a window of 64 x 32 reads 32 rows and 64 columns of
    /// the view.
    pub fn load_transposed(&self) -> Tile {
        intrinsic!(|scope| self
            .load(scope, true)
            .transposed()
            .tile(scope)
            .known_as(History::Loaded))
    }

    /// Stores a tile of the window's distribution, converted to the view's format.
    pub fn store(&self, tile: &Tile) {
        intrinsic!(|scope| {
            if let Some(tile) = self.storable(scope, tile) {
                let emitter = Emitter::new(scope);
                let owned = self.position.ownership(&emitter);
                self.position.check_orientation(scope, false);
                let index = self.position.index(&emitter);
                let store = |emitter: &Emitter<'_>, index: &[Index]| {
                    Transfer::new(emitter, &self.view, index, self.distribution).store_owned(
                        emitter,
                        owned,
                        &tile.words,
                    );
                };
                match self.position.if_aligned(&emitter, &self.view, &index) {
                    Some((is_aligned, aligned)) => {
                        emitter.branch(is_aligned, |it| store(it, &aligned), |it| store(it, &index))
                    }
                    None => store(&emitter, &index),
                }
            }
        })
    }

    /// Stores zero bits, and then waits as [`sync_operands()`] does, so the whole workgroup must call it.
    ///
    /// Unlike a store, this call may write to LDS that [tensor copies](crate::TensorMap::load)
    /// fill. A tensor copy cannot stop at a length that is in device memory. Use this call to clear
    /// the elements that the copy loaded from beyond that length.
    pub fn clear(&self) {
        intrinsic!(|scope| {
            if self.view.is_writable(scope) {
                let emitter = Emitter::new(scope);
                let words = words::count(self.view.format, self.distribution.registers());
                self.transfer(&emitter)
                    .store(&emitter, &vec![emitter.word(0); words]);
            }
            sync_operands::expand(scope);
        })
    }

    /// Atomically adds each element of the tile to the matching element of the view, so that many
    /// workgroups can add to the same elements. The view must hold f32, i32 or u32. Integers wrap.
    ///
    /// Each element is added once, even if several lanes hold it or the grid's tiles overlap. The
    /// additions happen in any order, so an f32 sum may differ in its last bits from run to run,
    /// and a GPU may flush subnormal values to zero.
    pub fn store_add(&self, tile: &Tile) {
        intrinsic!(|scope| {
            if !self.position.has_one_owner(scope) {
                refuse(
                    scope,
                    "the grid's tiles overlap, so `store_add` would add some elements twice; use a \
                     window of the grid's tile at `grid.origin()`, or a plan without overlap",
                );
            }
            let owned = self.position.ownership(&Emitter::new(scope));
            self.combine(scope, tile, Combine::Add, owned);
        })
    }

    /// Atomically replaces each element of an f32 view by the maximum of itself and the absolute
    /// value of the tile's element. Many workgroups can compute one amax in this way. NaN counts as
    /// the greatest value. The view must hold no negative number.
    pub fn store_max(&self, tile: &Tile) {
        intrinsic!(|scope| self.combine(scope, tile, Combine::MaxMagnitude, [None; 2]))
    }

    /// Moves down and across by whole tiles. Along an axis on which the tiles of its grid
    /// [overlap](crate::Plan::overlapping), it moves from one of those tiles to another.
    pub fn step(&mut self, down: usize, across: usize) {
        intrinsic!(|scope| {
            let tiles = [down, across].map(|number| Index::of(scope, number));
            self.position.step(scope, tiles);
        })
    }

    /// The number of tiles from this one to the view's edge along `axis`, including this tile and
    /// any partial last tile. It is the trip count of a loop that [steps](Self::step) to the edge.
    pub fn steps(&self, #[comptime] axis: Axis) -> usize {
        intrinsic!(|scope| {
            let emitter = Emitter::new(scope);
            let length = Index::of(scope, self.view.__expand_length_method(scope, axis));
            emitter.expand(self.position.steps(&emitter, axis, length))
        })
    }

    /// The window that lies `rows` and `columns` elements further on. Either may be negative.
    pub fn moved(&self, rows: usize, columns: usize) -> Window {
        intrinsic!(|scope| {
            let by = [rows, columns].map(|number| Index::of(scope, number));
            self.at(self.position.moved(scope, by))
        })
    }

    /// Gives `tile` this window's edges, so that reductions skip what lies outside the view. A tile
    /// needs this after it has passed through LDS, or if it was computed and not loaded.
    pub fn mask(&self, tile: &Tile) -> Tile {
        intrinsic!(|scope| {
            let (emitter, shape) = (Emitter::new(scope), tile.distribution.shape());
            let index = self.position.index(&emitter);
            let edges = self.view.edges(&emitter, &index, shape);
            Contents {
                edges,
                places: Place::of(&emitter, &self.view, &index, edges),
                ..tile.read(scope)
            }
            .tile(scope)
            .known_as(tile.history)
        })
    }
}

impl WindowExpand {
    pub(in crate::algebra) fn new(
        scope: &Scope,
        view: &ViewExpand,
        distribution: Distribution,
        origin: &OriginExpand,
    ) -> Self {
        let tile = distribution.shape();
        Self::in_blocks(scope, view, distribution, origin, tile, [Some(1); 2])
    }

    /// A window on a view that has one element for each block of another tensor. The window covers
    /// the blocks of that tensor's `tile` at `origin`. A block's length is `None` if the block
    /// spans the axis.
    pub(in crate::algebra) fn in_blocks(
        scope: &Scope,
        view: &ViewExpand,
        distribution: Distribution,
        origin: &OriginExpand,
        tile: [usize; 2],
        block: [Option<usize>; 2],
    ) -> Self {
        agreement::check_workgroup(scope, distribution.workgroup());
        let position = Position::new(scope, origin, view, tile, block);
        let emitter = Emitter::new(scope);
        let index = view.is_indexed().then(|| position.index(&emitter));
        WindowExpand {
            view: view.fetching(&emitter, index.as_deref().map(|it| (it, distribution))),
            distribution,
            position,
        }
    }

    /// What `clone` does in a kernel: the new window stays where it is when this one steps.
    #[doc(hidden)]
    pub fn __expand_clone_method(&self, scope: &Scope) -> Self {
        self.at(self.position.moved(scope, [0.into(); 2]))
    }

    fn at(&self, position: Position) -> Self {
        WindowExpand {
            view: self.view.clone(),
            distribution: self.distribution,
            position,
        }
    }

    /// The index of its first element in the view's descriptor.
    pub(super) fn index(&self, emitter: &Emitter<'_>) -> Vec<Index> {
        self.position.check_orientation(emitter.scope, false);
        self.position.index(emitter)
    }

    pub(super) fn transfer(&self, emitter: &Emitter<'_>) -> Transfer {
        Transfer::new(emitter, &self.view, &self.index(emitter), self.distribution)
    }

    fn combine(
        &self,
        scope: &Scope,
        tile: &TileExpand,
        how: Combine,
        owned: [Option<Ownership>; 2],
    ) {
        if let Some(tile) = self.storable(scope, tile) {
            let emitter = Emitter::new(scope);
            self.transfer(&emitter)
                .combine(&emitter, how, self.view.format, owned, &tile.words);
        }
    }

    /// The words and the edges of a tile of `distribution` at `index`.
    fn fetch(
        &self,
        emitter: &Emitter<'_>,
        index: &[Index],
        distribution: Distribution,
    ) -> (Vec<Value>, Edges) {
        let transfer = Transfer::new(emitter, &self.view, index, distribution);
        let Some((is_aligned, aligned)) = self.position.if_aligned(emitter, &self.view, index)
        else {
            return (transfer.load(emitter), transfer.edges);
        };
        let words = emitter.choose(
            is_aligned,
            words::count(self.view.format, distribution.registers()),
            |it| Transfer::new(it, &self.view, &aligned, distribution).load(it),
            |it| transfer.load(it),
        );
        (words, transfer.edges)
    }

    fn load(&self, scope: &Scope, transposed: bool) -> Contents {
        let emitter = Emitter::new(scope);
        self.position.check_orientation(scope, transposed);
        let distribution = match transposed {
            true => self.transposed_distribution(&emitter),
            false => self.distribution,
        };
        let index = self.position.index(&emitter);
        let plain = |emitter: &Emitter<'_>| self.fetch(emitter, &index, distribution).0;
        let (words, edges) =
            match Transfer::load_matrices(&emitter, &self.view, &index, distribution, plain) {
                Some(words) => (words, [None; 2]),
                None => self.fetch(&emitter, &index, distribution),
            };
        let loaded = Contents {
            distribution,
            format: self.view.format,
            words,
            edges,
            places: Place::of(&emitter, &self.view, &index, edges),
        };
        self.nan_unless_blocks_match(&emitter, loaded.noted_as_loaded(scope))
    }

    /// The distribution for a transposed load. It rejects a load from an LDS tile that has the
    /// window's own shape, which would miss part of that tile.
    fn transposed_distribution(&self, emitter: &Emitter<'_>) -> Distribution {
        let [rows, columns] = self.distribution.shape();
        let lengths = self.view.matrix_lengths(emitter).map(|it| it.known());
        let is_lds = matches!(self.view.memory.space, Space::Lds { .. });
        if is_lds && rows != columns && lengths == [Some(rows), Some(columns)] {
            refuse(
                emitter.scope,
                format!(
                    "`load_transposed` through a window of {rows} x {columns} reads {columns} rows \
                     and {rows} columns, but the tile in LDS is {rows} x {columns}; use a window \
                     of {columns} x {rows}, which is the shape of the transpose"
                ),
            );
        }
        self.distribution.transposed()
    }

    /// The tile in the view's format, unless it cannot be stored here.
    pub(super) fn storable(&self, scope: &Scope, tile: &TileExpand) -> Option<Contents> {
        self.view.takes_stores(scope).then_some(())?;
        let contents = tile.read(scope).stored_to(scope, &self.view);
        let Some(contents) = contents.renamed(scope, self.distribution) else {
            refuse(
                scope,
                format!(
                    "a tile held as {} is stored through a window of {}; call `redistribute` on it \
                     first, or make the window from the tile's own `distribution()`",
                    tile.distribution, self.distribution
                ),
            );
            return None;
        };
        let (own, format) = (tile.format, self.view.format);
        if tile.history == History::Codes && format.bits() <= 8 && own != format {
            refuse(
                scope,
                format!(
                    "codes that were quantised to {own} are stored in a view of {format}, where \
                     they would not match their scales; give the scheme the view's format"
                ),
            );
        }
        let tile = contents.converted(scope, self.view.format, Overflow::default());
        Some(self.nan_unless_blocks_match(&Emitter::new(scope), tile))
    }

    /// Replaces the blocks' values by NaN if a runtime test finds that they would be paired with
    /// the wrong elements. That happens if the tile does not line up with the blocks, or if the
    /// view has too many values.
    fn nan_unless_blocks_match(&self, emitter: &Emitter<'_>, mut tile: Contents) -> Contents {
        let (scope, lines_up) = (emitter.scope, self.position.lines_up_with_blocks(emitter));
        let has_one_per_block = self.position.has_one_per_block(emitter, &self.view);
        if tile.format.is_integer() || tile.format == Format::E2m1 {
            if has_one_per_block != Condition::Always {
                refuse(
                    scope,
                    format!(
                        "a view of {} for blocks that span an axis must have one element along that \
                         axis, and has no NaN to mark a wrong shape; give it that shape, and pass \
                         it as `plan.input(&view)?.per_block(block)`",
                        tile.format
                    ),
                );
            }
            if lines_up != Condition::Always {
                refuse(
                    scope,
                    format!(
                        "only the device can tell whether this tile lines up with its blocks, and \
                         {} has no NaN to mark one that does not; write its origin as a multiple \
                         of the block, as in `step * 128`",
                        tile.format
                    ),
                );
            }
            return tile;
        }
        let matches = emitter.both(lines_up, has_one_per_block);
        if matches != Condition::Always {
            let nans = Tile::__expand_splat(scope, tile.distribution, f32::NAN.into()).read(scope);
            let nans = nans.converted(scope, tile.format, Overflow::default());
            for (word, nan) in tile.words.iter_mut().zip(nans.words) {
                *word = emitter.select(matches, *word, nan);
            }
        }
        tile
    }
}

impl ViewExpand {
    /// Whether the kernel may write to the view here. If not, the kernel is refused.
    fn is_writable(&self, scope: &Scope) -> bool {
        if !self.writable && self.memory.lds_place().is_some() {
            refuse(
                scope,
                "the kernel stores to a view of LDS that is read-only, such as an operand of a \
                 pipeline's step; load it, and multiply the tile that you compute from it",
            );
        } else if !self.writable {
            refuse(
                scope,
                "the kernel stores to an input; bind that tensor with `Plan::output`, and check \
                 the order of the kernel's arguments",
            );
        }
        self.check_not_awaited(scope);
        self.writable
    }

    /// Like `is_writable`, but it also refuses LDS that tensor copies fill.
    pub(super) fn takes_stores(&self, scope: &Scope) -> bool {
        let is_writable = self.is_writable(scope);
        if is_writable && self.is_filled_by_copies(scope) {
            refuse(
                scope,
                "the kernel stores to a block of LDS that tensor copies fill; use another block, or \
                 `Window::clear` to store zeros",
            );
        }
        is_writable
    }
}

impl IntoMut for WindowExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        self.at(self.position.movable(scope))
    }
}

impl Assign for WindowExpand {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        if self.position.is_at_home(scope) {
            *self = value.into_mut(scope);
        } else if self.view.is_same_as(&value.view) && self.distribution == value.distribution {
            self.position.overwrite(scope, value.position);
        } else {
            refuse(
                scope,
                "a loop or a branch assigns a window of another view or distribution, but only a \
                 window's place can change as the kernel runs; load or store inside the branch",
            );
        }
    }
}

impl RuntimeAssign for WindowExpand {
    fn init_mut(&self, scope: &Scope) -> Self {
        WindowExpand {
            // The indices that this window has loaded exist only in its own branch.
            view: self.view.fetching(&Emitter::new(scope), None),
            ..self.at(self.position.unassigned(scope))
        }
    }
}
