//! Launch plans: one source for a kernel's distributions, arguments and launch size.

mod binding;
pub(super) mod class;
mod grid;
mod launch;
mod order;
mod quantized_arg;
mod scalars;
mod scales_arg;
mod shape;
mod stamp;
mod teams;
mod tensor_map;
mod view_arg;
mod zero;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use cubecl::prelude::*;

pub use grid::{Grid, GridArg, GridExpand, Origins, OriginsExpand};
pub use quantized_arg::QuantizedArg;
pub use scales_arg::ScalesArg;
pub use shape::Assume;
use stamp::{Stamp, StampKey};
pub use tensor_map::TensorMapArgument;
pub(super) use view_arg::Numbers;
pub use view_arg::{LdsArg, ViewArg};

use crate::{Distribution, Error, Format, LdsLayout, Target, TensorView, Workgroup};
use wavetile_layout::lds::Arena;

/// Plans one launch, in which each workgroup works on tiles of one shape.
///
/// The plan asks the device for its wave size, and derives both the distributions and the launch
/// size from it, so they cannot disagree. The plan also checks each kernel argument that it makes,
/// and [`launch!`](crate::launch) starts the kernel.
#[derive(Debug)]
pub struct Plan {
    client: Option<launch::Launcher>,
    target: Target,
    tile: [usize; 2],
    step: [usize; 2],
    /// The rows and columns of tiles that one cluster of workgroups takes.
    cluster: [usize; 2],
    stamp: Arc<Stamp>,
    lds: Arena,
    tensors: Vec<(TensorView, Role)>,
    /// The outputs that the launch fills with zeros first.
    zeroed: Vec<TensorView>,
    refuses_grids: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Input,
    ElementwiseInput,
    Output,
}

impl Plan {
    /// A plan for workgroups of `waves` waves, on tiles of `tile` rows and columns.
    pub fn new(client: &Client, tile: [usize; 2], waves: usize) -> Result<Self, Error> {
        Ok(Plan {
            client: Some(launch::Launcher(client.clone())),
            ..Self::for_target(Target::of(client)?, tile, waves)?
        })
    }

    /// Like [`Plan::new`], but with no client. Such a plan checks arguments and makes
    /// distributions, and [`launch!`](crate::launch) cannot start its kernel.
    pub fn for_target(target: Target, tile: [usize; 2], waves: usize) -> Result<Self, Error> {
        let workgroup = Workgroup {
            wave_size: target.wave_size,
            waves,
        };
        if waves == 0 || workgroup.threads() > target.max_threads {
            return Err(Error::Workgroup {
                waves,
                wave_size: target.wave_size,
                limit: target.max_threads,
            });
        }
        if tile.contains(&0) {
            return Err(Error::Tiling {
                reason: format!("a tile of {tile:?} is empty"),
            });
        }
        Ok(Plan {
            client: None,
            target,
            tile,
            step: tile,
            stamp: Stamp::new(workgroup),
            lds: Arena::new(target.lds_limit),
            tensors: Vec::new(),
            zeroed: Vec::new(),
            refuses_grids: false,
            cluster: [1; 2],
        })
    }

    /// Makes each tile of the grid overlap the next by `overlap` rows and columns. A window at a
    /// [`Grid::origin`] loads its whole tile, but only one workgroup stores each element.
    ///
    /// Overlapping speeds up an output whose rows are misaligned. Overlap by 32 bytes along those
    /// rows, and let one wave hold each row of the tile. Workgroups then divide each row at sector
    /// boundaries, so none writes a partial sector.
    ///
    /// Call this before making any argument. With overlapping tiles, a kernel cannot work in place.
    ///
    /// Along an axis on which the grid has a single tile, nothing overlaps. So a window that
    /// [steps](crate::Window::step) along that axis moves by its whole length.
    pub fn overlapping(self, overlap: [usize; 2]) -> Result<Self, Error> {
        let tile = self.tile;
        let step = [0, 1].map(|axis| tile[axis].saturating_sub(overlap[axis]));
        let reason = match (step.contains(&0), self.tensors.is_empty()) {
            (false, true) => return Ok(Plan { step, ..self }),
            (true, _) => format!("tiles of {tile:?} cannot overlap by {overlap:?}"),
            (_, false) => "ask for an overlap before making any argument".into(),
        };
        Err(Error::Tiling { reason })
    }

    /// The device.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The workgroup, from which distributions of any shape are made.
    pub fn workgroup(&self) -> Workgroup {
        self.stamp.workgroup
    }

    /// The rows and columns of a tile.
    pub fn tile(&self) -> [usize; 2] {
        self.tile
    }

    /// The rows and columns from one tile of the grid to the next.
    pub fn step(&self) -> [usize; 2] {
        self.step
    }

    /// [`Distribution::raked`] for this workgroup and tile.
    pub fn raked(&self, vector: usize) -> Result<Distribution, Error> {
        Distribution::raked(self.workgroup(), self.tile, vector)
    }

    /// [`Distribution::blocked`] for this workgroup and tile.
    pub fn blocked(&self, block: [usize; 2]) -> Result<Distribution, Error> {
        Distribution::blocked(self.workgroup(), self.tile, block)
    }

    /// The argument for a [`View`](crate::View) that the kernel loads from.
    pub fn input(&mut self, tensor: &TensorView) -> Result<ViewArg, Error> {
        self.input_in_tiles(tensor, self.tile)
    }

    /// Like [`Plan::input`], for a view that is read in tiles of another shape than the plan's,
    /// such as a GEMM's operand. If those tiles divide the view exactly, each window needs only one
    /// mask.
    pub fn input_in_tiles(
        &mut self,
        tensor: &TensorView,
        tile: [usize; 2],
    ) -> Result<ViewArg, Error> {
        self.bind(tensor, Role::Input, tile.map(|length| length.max(1)))
    }

    /// Like [`Plan::input`], but the same view may also be an output, so that the kernel works in
    /// place. The workgroup that stores an element must be the one that loads it, and the load must
    /// come first.
    pub fn elementwise_input(&mut self, tensor: &TensorView) -> Result<ViewArg, Error> {
        match self.step == self.tile {
            true => self.bind(tensor, Role::ElementwiseInput, self.tile),
            false => self.input(tensor),
        }
    }

    /// The argument for a [`View`](crate::View) that the kernel stores to. It must overlap neither
    /// itself nor another tensor of this plan.
    pub fn output(&mut self, tensor: &TensorView) -> Result<ViewArg, Error> {
        if tensor.overlaps_itself() {
            return Err(Error::OverlapsItself {
                output: tensor.to_string(),
            });
        }
        self.bind(tensor, Role::Output, self.tile)
    }

    /// Like [`Plan::output`], but [`launch!`](crate::launch) fills the tensor with zeros before the
    /// kernel runs. Use it for an amax or a sum that workgroups update atomically.
    ///
    /// The tensor cannot also be an input. Launching with CubeCL's own `launch` is an error,
    /// because that would not zero the tensor.
    pub fn zeroed_output(&mut self, tensor: &TensorView) -> Result<ViewArg, Error> {
        if let Some((other, _)) = self.tensors.iter().find(|it| tensor.overlaps(&it.0)) {
            return Err(overlap_error(tensor, other));
        }
        let output = self.output(tensor)?;
        self.zeroed.push(tensor.clone());
        self.stamp.has_zeroed_output.store(true, Relaxed);
        Ok(output)
    }

    fn bind(
        &mut self,
        tensor: &TensorView,
        role: Role,
        tile: [usize; 2],
    ) -> Result<ViewArg, Error> {
        self.note(tensor, role)?;
        Ok(ViewArg::global(&self.stamp, tensor, tile, role))
    }

    /// Adds a tensor to the launch. It is an error if an output would overlap another tensor.
    fn note(&mut self, tensor: &TensorView, role: Role) -> Result<(), Error> {
        for (earlier, earlier_role) in &self.tensors {
            let (output, other, other_role) = match (role, *earlier_role) {
                (Role::Output, other_role) => (tensor, earlier, other_role),
                (_, Role::Output) => (earlier, tensor, role),
                _ => continue,
            };
            let is_in_place = || {
                other_role == Role::ElementwiseInput
                    && same_elements(output, other)
                    && !self.zeroed.iter().any(|zeroed| zeroed.overlaps(other))
            };
            if output.overlaps(other) && !is_in_place() {
                return Err(overlap_error(output, other));
            }
        }
        self.tensors.push((tensor.clone(), role));
        Ok(())
    }

    /// The argument for a [`View`](crate::View) of a tile in LDS that `writer` stores and `reader`
    /// loads, in the layout that [`LdsLayout::solve`] finds best for this device.
    ///
    /// Both distributions are in the coordinates of the tile in LDS. For a reader that calls
    /// [`load_transposed`](crate::Window::load_transposed), pass its distribution transposed.
    pub fn lds_tile(
        &mut self,
        format: Format,
        writer: &Distribution,
        reader: &Distribution,
    ) -> Result<ViewArg, Error> {
        let [rows, columns] = writer.shape();
        if rows != columns && reader.shape() == [columns, rows] {
            return Err(Error::LdsLayout {
                layout: format!("for a tile of {rows} x {columns}"),
                reason: format!(
                    "cannot be read as {columns} x {rows}; to transpose it, make a distribution \
                     `turned` of {columns} x {rows}, pass `turned.transposed()` as the reader, and \
                     call `load_transposed` on a window of `turned`"
                ),
            });
        }
        self.lds(&LdsLayout::solve(&self.target, format, writer, reader)?)
    }

    /// The argument for a [`View`](crate::View) of LDS in a layout of the caller's choice.
    pub fn lds(&mut self, layout: &LdsLayout) -> Result<ViewArg, Error> {
        self.lds.add_block(layout.bytes())?;
        Ok(ViewArg::lds(&self.stamp, layout))
    }

    /// The argument for an [`Lds`](crate::Lds) block of `bytes`.
    pub fn lds_block(&mut self, bytes: usize) -> Result<LdsArg, Error> {
        self.lds.add_block(bytes)?;
        let teams = self.stamp.teams.get().map(|&it| (it, self.workgroup()));
        Ok(LdsArg { bytes, teams })
    }

    /// Counts the LDS that a reduction of `held` takes, with blocks of `block` rows and columns. A
    /// reduction within each wave takes none. [`launch!`](crate::launch) counts this LDS anyway, so
    /// call this method only to learn earlier whether a tile fits.
    pub fn reserve_reduction(
        &mut self,
        held: &Distribution,
        block: [usize; 2],
    ) -> Result<(), Error> {
        let bytes = held.per_block(block)?.trading_bytes();
        self.lds
            .grow_scratch(if held.crosses_waves(block) { bytes } else { 0 })
    }

    /// The LDS that its arguments take, in bytes.
    pub fn lds_bytes(&self) -> usize {
        self.lds.bytes()
    }

    /// The argument for a [`Grid`] with one workgroup for each tile of a tensor of `lengths`.
    pub fn grid(&self, lengths: impl IntoIterator<Item = usize>) -> Result<GridArg, Error> {
        GridArg::new(self, lengths.into_iter().collect(), None, None)
    }

    /// Like [`Plan::grid`], but groups the rows of tiles into bands of up to `height`. Consecutive
    /// workgroups go down one column of a band, and then move to its next column.
    ///
    /// Workgroups that run at the same time then share more in the cache: the operands of a GEMM,
    /// or the sectors of a transposed output. On a device with several
    /// [chiplets](Target::chiplets), each chiplet takes one range of consecutive tiles in that
    /// order.
    pub fn grid_in_bands(
        &self,
        lengths: impl IntoIterator<Item = usize>,
        height: usize,
    ) -> Result<GridArg, Error> {
        GridArg::new(self, lengths.into_iter().collect(), Some(height), None)
    }

    /// Like [`Plan::grid_in_bands`], but it launches only `resident` workgroups for each CU, and
    /// each takes many tiles in turn. The kernel loops over [`Grid::tiles`].
    pub fn persistent_grid(
        &self,
        lengths: impl IntoIterator<Item = usize>,
        height: usize,
        resident: usize,
    ) -> Result<GridArg, Error> {
        let workgroups = resident.saturating_mul(self.target.compute_units.unwrap_or(usize::MAX));
        GridArg::new(
            self,
            lengths.into_iter().collect(),
            Some(height),
            Some(workgroups),
        )
    }

    /// Makes any further grid an error. A building block calls this after making a grid whose size
    /// depends on the device, because a second grid would have the same size on some devices only.
    #[must_use]
    pub fn without_further_grids(self) -> Self {
        Plan {
            refuses_grids: true,
            ..self
        }
    }

    /// The launch's cube size.
    pub fn cube_dim(&self) -> CubeDim {
        CubeDim::new_1d(self.threads() as u32)
    }

    /// The launch's address type. It has 64 bits if any argument needs them, so call this after
    /// making all the arguments.
    pub fn address_type(&self) -> AddressType {
        self.stamp.address_type()
    }
}

fn overlap_error(output: &TensorView, other: &TensorView) -> Error {
    Error::Overlap {
        output: output.to_string(),
        other: other.to_string(),
    }
}

fn same_elements(a: &TensorView, b: &TensorView) -> bool {
    let [x, y] = [a, b].map(|tensor| {
        let mut strided = tensor
            .descriptor()
            .in_bytes(tensor.format())
            .map(crate::Extent::get);
        strided.start += tensor.base() * tensor.format().per_byte();
        (
            strided,
            tensor.descriptor().padding(),
            tensor.format().bits(),
        )
    });
    x == y
}
