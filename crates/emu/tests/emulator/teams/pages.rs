//! Tensor copies of pages, and the zeroing of copied rows that lie beyond a sequence's length.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Arch, Axis, Distribution, Format, Grid, Lds, LdsLayout, Origin, Plan, Ring, TensorMap,
    TensorView, View, launch, lds::Boxes, produce,
};
use wavetile_emu::Emulator;

/// The number of rows is not a power of two. Some of the page sizes are not either.
const TILE: [usize; 2] = [96, 32];
const PAGES: usize = 4;
const HEADS: usize = 2;
/// Two of these pages do not exist.
const TABLE: [i32; 7] = [2, 0, -1, 3, PAGES as i32, 1, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mistake {
    None,
    NoTable,
    TwoTables,
    NoPages,
    TableIsOutput,
    StartsWithinCopy,
    StoresZeros,
    OneWaveClears,
    ConsumersCopy,
}

#[cube(launch, address_type = "dynamic")]
fn read_pages(
    pages: &TensorMap,
    table: &View,
    length: usize,
    lds: &Lds,
    output: &mut View,
    grid: &Grid,
    #[comptime] layout: LdsLayout,
    #[comptime] held: Distribution,
    #[comptime] mistake: Mistake,
) {
    let (ring, origin) = (
        Ring::new(1usize, comptime!(held.workgroup()), 1usize),
        grid.origin(),
    );
    produce(|| {
        ring.reserve(0, comptime!(layout.bytes()));
        let map = match mistake {
            Mistake::NoTable => pages.clone(),
            Mistake::TwoTables => pages.paged(table).paged(table),
            _ => pages.paged(table),
        };
        let row = origin.row() + comptime!(usize::from(mistake == Mistake::StartsWithinCopy));
        ring.load(0, &map, &origin.with(row, 0), &lds.view(layout));
    });
    if comptime!(mistake == Mistake::ConsumersCopy) {
        ring.load(0, &pages.paged(table), &origin, &lds.view(layout));
    }
    ring.acquire(0);
    let (view, own) = (lds.view(layout), length.saturating_sub(origin.row()));
    let beyond = view.slice(Axis::Rows, own, comptime!(TILE[0]));
    if comptime!(mistake == Mistake::StoresZeros) {
        beyond
            .first_window(held)
            .store(&wavetile::Tile::splat(held, 0.0));
    } else if comptime!(mistake != Mistake::OneWaveClears) || UNIT_POS < 32 {
        beyond.first_window(held).clear();
    }
    let tile = view.window(held, &Origin::at(0, 0)).load();
    output.window(held, &origin).store(&tile);
}

/// Reads the first `length` rows of the table's pages, each of which has `slots` rows. The result has
/// more than `length` rows.
fn check(slots: usize, length: usize, producers: usize, mistake: Mistake) -> Result<()> {
    let client = Emulator::new(Arch::Sm90).client();
    let (lengths, rows) = ([PAGES, slots, HEADS, TILE[1]], TABLE.len() * slots + 40);
    let values = Vec::from_iter((1..=lengths.iter().product::<usize>()).map(|it| it as f32));
    let pages = TensorView::from_slice(&client, &values, &lengths)?.permute(&[0, 2, 1, 3])?;
    let table = TensorView::from_slice(&client, &TABLE, &[TABLE.len()])?;
    let result = TensorView::empty(&client, Format::F32, &[HEADS, rows, TILE[1]])?;

    let plan = Plan::new(&client, TILE, 4)?;
    let mut plan = match producers {
        1 => plan.with_producers(1, [1, 1])?,
        _ => plan.with_four_producers(1)?,
    };
    let boxes = Boxes::new(Format::F32, TILE, Axis::Columns).unwrap();
    let map = match mistake {
        Mistake::NoPages => plan.tensor_map(&pages, boxes, false)?,
        _ => plan.paged_tensor_map(&pages, boxes)?,
    };
    let table = match mistake {
        Mistake::TableIsOutput => plan.output(&table)?,
        _ => plan.input(&table)?,
    };
    let (layout, held) = (boxes.layout().as_operand(), plan.raked(4)?);
    let (lds, output) = (plan.lds_block(layout.bytes())?, plan.output(&result)?);
    let grid = plan.grid([HEADS, rows, TILE[1]])?;
    launch!(
        plan,
        read_pages(map, table, length, lds, output, grid, layout, held, mistake)
    )?;

    for (number, found) in result.to_vec::<f32>(&client)?.into_iter().enumerate() {
        let (head, row, column) = (
            number / TILE[1] / rows,
            number / TILE[1] % rows,
            number % TILE[1],
        );
        let page = TABLE.get(row / slots).map(|&it| it as usize);
        let expected = page
            .filter(|&page| page < PAGES && row < length)
            .map_or(0.0, |page| {
                values[((page * slots + row % slots) * HEADS + head) * TILE[1] + column]
            });
        assert_eq!(found, expected, "{slots} slots, row {row} of {length}");
    }
    Ok(())
}

#[test]
fn pages_of_any_multiple_of_8_rows_arrive_in_the_order_of_the_table() -> Result<()> {
    for slots in [8, 16, 24, 32, 48, 96, 160] {
        for length in [0, 5 * slots + 3, 100 * slots] {
            check(slots, length, 1, Mistake::None)?;
            check(slots, length, 4, Mistake::None)?;
        }
    }
    Ok(())
}

#[test]
fn each_misuse_of_pages_is_an_error_that_names_it() {
    for (slots, mistake, cause) in [
        (12, Mistake::None, "a multiple of 8 rows in each"),
        (16, Mistake::NoTable, "has no table"),
        (16, Mistake::TwoTables, "takes one page table"),
        (16, Mistake::NoPages, "paged_tensor_map"),
        (16, Mistake::TableIsOutput, "cannot lie in an output"),
        (16, Mistake::StartsWithinCopy, "a multiple of 8 rows"),
        (16, Mistake::StoresZeros, "`Window::clear`"),
        (16, Mistake::ConsumersCopy, "inside `produce`"),
        (16, Mistake::OneWaveClears, "barrier"),
    ] {
        let error = format!("{:#}", check(slots, 50, 4, mistake).unwrap_err());
        assert!(error.contains(cause), "{mistake:?}: {error}");
    }
}
