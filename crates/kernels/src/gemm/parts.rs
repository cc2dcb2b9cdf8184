//! The second half of split-K: adds the parts in order, and applies the epilogue.

use cubecl::prelude::*;
use wavetile::{
    Assume, Distribution, Epilogue, EpilogueSpec, Error, Format, Grid, Lds, Plan, Target,
    TensorView, Tile, View, isa::keep_order, launch,
};

/// The usual tile. A result that is split along K is small, so it needs small tiles to fill a device.
const TILE: [usize; 2] = [2, 128];
/// The tile sides to try if `TILE` does not suit the scale blocks of an output.
const SIDES: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];
/// The consecutive elements that a lane holds: 16 bytes of a 16-bit output.
const VECTOR: usize = 8;
/// The most waves in a workgroup.
const WAVES: usize = 4;
/// The registers that a lane loads before it adds any of them.
const IN_FLIGHT: usize = 128;

#[cube(launch, address_type = "dynamic")]
fn add_parts(parts: &View, epilogue: &mut Epilogue, grid: &Grid, #[comptime] held: Distribution) {
    let (origin, batch) = (
        grid.origin(),
        comptime!((IN_FLIGHT / held.registers()).max(1)),
    );
    let mut pending = epilogue.start(held, &origin);
    let mut sums = pending.initial_sums().unmasked();
    for first in range_stepped(0, parts.batch_length(0usize), batch) {
        // A part that the tensor does not have loads as zeros.
        let mut loaded = Sequence::<Tile>::new();
        #[unroll]
        for number in 0..batch {
            loaded.push(
                parts
                    .pick(0usize, first + number)
                    .window(held, &origin)
                    .load()
                    .unmasked(),
            );
        }
        keep_order(&Sequence::new());
        #[unroll]
        for number in 0..batch {
            sums = &sums + &loaded[number];
        }
    }
    pending.finish(&sums, &Lds::new(0usize));
}

/// The second kernel of split-K. It adds the f32 tensor `parts`, of `[parts, .., M, N]`, along its
/// first axis, and applies `epilogue` to the sums. It adds in order, so every run gives the same bits.
///
/// Call it after your own kernel, if that kernel's [schedule](wavetile::Schedule) splits K. It
/// queues the kernel, and does not wait.
pub fn sum_parts(
    client: &Client,
    parts: &TensorView,
    epilogue: &EpilogueSpec,
) -> Result<(), Error> {
    prepare(client, parts, epilogue)?()
}

/// The tile whose area is nearest to that of [`TILE`], among those that suit the blocks of the
/// outputs' scales. If there is none, it is one that the epilogue refuses.
pub(super) fn tile_for(epilogue: &EpilogueSpec) -> [usize; 2] {
    let multiple = epilogue.tile_multiple();
    let whole = |tile: [usize; 2]| [0, 1].map(|axis| num_integer::lcm(tile[axis], multiple[axis]));
    let suits = |tile: &[usize; 2]| epilogue.check_tile(*tile).is_ok();
    let usual = whole(TILE);
    if suits(&usual) {
        return usual;
    }
    let all = SIDES
        .into_iter()
        .flat_map(|rows| SIDES.map(|columns| whole([rows, columns.max(VECTOR)])));
    let excess = |tile: &[usize; 2]| tile[0].saturating_mul(tile[1]).abs_diff(TILE[0] * TILE[1]);
    all.filter(suits).min_by_key(excess).unwrap_or(usual)
}

/// Makes the checks of [`sum_parts`], and returns a closure that queues its kernel.
pub(super) fn prepare(
    client: &Client,
    parts: &TensorView,
    epilogue: &EpilogueSpec,
) -> Result<impl FnOnce() -> Result<(), Error> + use<>, Error> {
    let (lengths, found) = (
        epilogue.lengths()?,
        Vec::from_iter(parts.descriptor().lengths()),
    );
    parts.check_format("tensor of parts", &[Format::F32])?;
    if found[1..] != lengths {
        let expected = [&found[..1], &lengths].concat();
        return Err(Error::Lengths {
            what: "tensor of parts",
            found,
            expected,
        });
    }
    let tile = tile_for(epilogue);
    let lanes = tile[0].saturating_mul(tile[1]) / VECTOR;
    let mut plan = Plan::new(
        client,
        tile,
        (lanes / Target::of(client)?.wave_size).clamp(1, WAVES),
    )?;
    let (parts, epilogue) = (
        plan.input(parts)?.assuming(Assume::Vectors),
        plan.epilogue(epilogue)?,
    );
    let (grid, held) = (plan.grid(lengths)?, plan.raked(VECTOR)?);
    Ok(move || launch!(plan, add_parts(parts, epilogue, grid, held)))
}
