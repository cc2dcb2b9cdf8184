//! Windows on random chains of transforms, sliced again by the kernel, against the host's offsets.
//! Each draw is a kernel of its own, so this runs only on emulators.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use fastrand::Rng;
use libtest_mimic::Trial;
use wavetile::{
    Arch, Axis, Distribution, Extent, Format, LdsLayout, Origin, Plan, TensorView, View,
    isa::{await_copies, commit_copies},
    launch,
};
use wavetile_emu::Emulator;

pub fn trials() -> Vec<Trial> {
    crate::trials![windows_agree_with_random_transformed_views]
}

const SIDE: usize = 32;
const DRAWS: u64 = 200;

/// A number whose expression shows the kernel its alignment: `times * unit + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Number {
    times: usize,
    unit: usize,
    offset: isize,
}

impl Number {
    fn draw(rng: &mut Rng, most: usize, offsets: &[isize]) -> Self {
        let unit = [1, 4, 16, 16][rng.usize(..4)];
        Number {
            times: rng.usize(..=most / unit),
            unit,
            offset: offsets[rng.usize(..offsets.len())],
        }
    }

    fn get(self) -> isize {
        (self.times * self.unit).cast_signed() + self.offset
    }
}

/// `one` is 1, which only the host knows.
#[cube]
fn number(one: usize, #[comptime] it: Number) -> usize {
    one * comptime!(it.times) * comptime!(it.unit) + comptime!(it.offset as i32) as usize
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Draw {
    /// The bounds of the columns.
    start: Number,
    end: Number,
    row: Number,
    column: Number,
    held: Distribution,
}

/// Copies a window of `view` to `dense` through LDS, or stores `dense` to that window.
#[cube(launch, address_type = "dynamic")]
fn exchange(
    view: &mut View,
    dense: &mut View,
    lds: &mut View,
    one: usize,
    #[comptime] stores: bool,
    #[comptime] draw: Draw,
) {
    let held = comptime!(draw.held);
    let (start, end) = (number(one, draw.start), number(one, draw.end));
    let origin = Origin::at(number(one, draw.row), number(one, draw.column));
    let window = view.slice(Axis::Columns, start, end).window(held, &origin);
    if stores {
        window.store(&dense.first_window(held).load());
    } else {
        window.start_copy(&lds.first_window(held)).finish();
        commit_copies();
        await_copies(0usize);
        sync_cube();
        dense
            .first_window(held)
            .store(&lds.first_window(held).load());
    }
}

/// A matrix from a tensor of three axes.
fn transformed(rng: &mut Rng, tensor: &TensorView) -> Result<TensorView> {
    let mut view = tensor.clone();
    let amount = |rng: &mut Rng| [0, 0, 1, 3, 4, 16][rng.usize(..6)];
    for axis in (0..3).rev() {
        if rng.bool() {
            view = view.pad(axis, amount(rng), amount(rng))?;
        }
        let length = view.descriptor().length(axis);
        match rng.usize(..6) {
            0 => view = view.slice(axis, amount(rng).min(length - 1)..length)?,
            1 if length > 2 => view = view.embed(axis, &[(length - 1) / 2, 2], &[2, 1])?,
            2 => view = view.embed(axis, &[Extent::Static(length)], &[Extent::Static(1)])?,
            _ => {}
        }
    }
    let rank = view.descriptor().rank();
    let mut order: Vec<_> = (0..rank).collect();
    rng.shuffle(&mut order[..rank - 1]);
    view = view.permute(&order)?;
    for left in (2..rank).rev() {
        view = view.merge(rng.usize(..left))?;
    }
    Ok(if rng.usize(..4) == 0 {
        view.transpose()?
    } else {
        view
    })
}

fn check(client: &Client, rng: &mut Rng) -> Result<()> {
    let format = [Format::U8, Format::F16, Format::F32][rng.usize(..3)];
    let lengths = [
        rng.usize(1..5),
        rng.usize(1..7),
        [3, 8, 16, 32, 37, 48][rng.usize(..6)],
    ];
    let size = format.bytes();
    let mut random = |lengths: &[usize]| -> Result<_> {
        let count = size * lengths.iter().product::<usize>();
        let bytes: Vec<_> = (0..count).map(|_| rng.u8(1..)).collect();
        let handle = client.create_from_slice(&bytes);
        Ok((TensorView::dense(&handle, format, lengths)?, handle, bytes))
    };
    let (tensor, dense) = (random(&lengths)?, random(&[SIDE; 2])?);
    let view = transformed(rng, &tensor.0)?;
    let [rows, columns] = view.matrix_lengths();

    let mut plan = Plan::new(client, [SIDE; 2], 1)?;
    let mut held = plan.raked([4, 8, 16][rng.usize(..3)])?;
    if view.runs_along() == Axis::Rows {
        held = held.transposed();
    }
    let draw = Draw {
        start: Number::draw(rng, columns / 3, &[0, 0, 0, 3]),
        end: Number::draw(rng, columns, &[16, 64, 1 << 20, 21]),
        row: Number::draw(rng, rows / 2, &[0, 0, -4, -1]),
        column: Number::draw(rng, columns / 3, &[0, 0, -16, -3]),
        held,
    };
    let stores = rng.bool();
    let (arguments, tile) = ((plan.output(&view)?, plan.output(&dense.0)?), [SIDE; 2]);
    let lds = plan.lds(&LdsLayout::plain(format, tile)?)?;
    plan.grid(tile)?;
    launch!(
        plan,
        exchange(arguments.0, arguments.1, lds, 1, stores, draw)
    )?;

    let (mut in_tensor, mut in_dense) = (tensor.2, dense.2);
    for (at, element) in in_dense.chunks_mut(size).enumerate() {
        let row = draw.row.get() + (at / SIDE).cast_signed();
        let column = draw.start.get() + draw.column.get() + (at % SIDE).cast_signed();
        let index = [row, column].map(isize::cast_unsigned);
        let is_inside = (draw.start.get()..draw.end.get()).contains(&column);
        let place = view.descriptor().offset(&index).filter(|_| is_inside);
        match (place.map(|it| &mut in_tensor[it * size..][..size]), stores) {
            (Some(place), true) => place.copy_from_slice(element),
            (Some(place), false) => element.copy_from_slice(place),
            (None, true) => {}
            (None, false) => element.fill(0),
        }
    }
    for (handle, expected) in [(tensor.1, in_tensor), (dense.1, in_dense)] {
        let found = client.read_one(handle)?;
        ensure!(
            found[..] == expected[..],
            "{view}, stores: {stores}, {draw:?}"
        );
    }
    Ok(())
}

fn windows_agree_with_random_transformed_views() -> Result<()> {
    // The first has asynchronous copies, and the second has waves of 64 lanes.
    let clients = [Arch::Sm90, Arch::Gfx942].map(|arch| Emulator::new(arch).client());
    for (seed, client) in (0..DRAWS).zip(clients.iter().cycle()) {
        check(client, &mut Rng::with_seed(seed)).with_context(|| format!("seed {seed}"))?;
    }
    Ok(())
}
