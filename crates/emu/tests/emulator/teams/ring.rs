//! A GEMM with a two-stage ring buffer, written with raw barriers. It can be told to make one mistake.

use anyhow::Result;
use cubecl::{ir::prelude::Value, prelude::*};
use half::bf16;
use wavetile::{
    Arch, Axis, Barriers, Format, Grid, Lds, LdsLayout, Origin, Plan, Product, TensorMap,
    TensorView, Tile, View, isa::Operation, launch, lds::Boxes, produce,
};
use wavetile_emu::{Emulator, Fault};

use super::tamper::{erase, find, set_address, set_operand};
use crate::support::taken;

/// The number of consumer waves. The producer is the first lane of the wave after them.
pub const WAVES: usize = 8;
const ROWS: usize = 128;
/// The columns of the result, and the K of a step.
const SIDE: usize = 64;
const STAGES: usize = 2;
const STEPS: usize = 3;
/// The tiles that each workgroup takes.
const TILES: usize = 2;
pub const A_BYTES: usize = 2 * ROWS * SIDE;
pub const STAGE_BYTES: usize = A_BYTES + 2 * SIDE * SIDE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mistake {
    #[default]
    None,
    NoWaitForFull,
    NoWaitForEmpty,
    TooFewArrivals,
    TooManyArrivals,
    /// The stage is released before the MMA has finished, or before the ordinary loads.
    EarlyRelease,
    /// Each workgroup of a cluster waits only for its own consumers.
    LocalRelease,
    TooManyBytes,
    /// The barrier expects only the bytes of A, so the phase ends before B has arrived.
    OneBoxExpected,
    /// The barrier expects fewer bytes than any box has, so the phase never ends.
    TooFewBytes,
    /// The consumers always wait for phase 0.
    StalePhase,
    /// The producer waits for the release of the step that it has yet to fill.
    ProducerAhead,
    /// The producer ends without waiting for the last releases.
    NoLastWaits,
    /// The producer starts one more step than the consumers take.
    SpareCopy,
    /// The consumers load the output that they have stored with tensor copies.
    ReadsOwnStream,
    /// Every tile is stored to the first rows of the output.
    OneDestination,
    // This mistake and those below are made by editing the expanded kernel.
    NoInit,
    NoClusterBarrier,
    NoFenceAfterInit,
    NoFenceBeforeStore,
    NoWaitBetweenStores,
    NoLastWaitForStores,
    RegistersKept,
    LoadOffVector,
    LdsOffLine,
    NegativeStore,
    AbsentWorkgroup,
    HugeByteCount,
    HugeArrivalCount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub mistake: Mistake,
    /// Whether two workgroups share B.
    pub is_pair: bool,
    /// Whether the consumers add up the steps of A with ordinary loads, and multiply nothing.
    pub loads: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Spec {
    form: Form,
    cluster: usize,
    product: Product,
    layouts: [LdsLayout; 2],
}

impl Spec {
    fn has(&self, mistake: Mistake) -> bool {
        self.form.mistake == mistake
    }

    fn releases(&self) -> usize {
        match self.form.mistake {
            Mistake::TooFewArrivals => WAVES - 1,
            Mistake::TooManyArrivals => WAVES + 1,
            Mistake::LocalRelease => WAVES,
            _ => WAVES * self.cluster,
        }
    }

    fn expected_bytes(&self) -> usize {
        match self.form.mistake {
            Mistake::TooManyBytes => STAGE_BYTES + 16,
            Mistake::OneBoxExpected => A_BYTES,
            Mistake::TooFewBytes => 16,
            _ => STAGE_BYTES,
        }
    }
}

#[cube]
fn stage(lds: &Lds, count: usize, #[comptime] spec: Spec) -> (View, View) {
    let start = count % STAGES * STAGE_BYTES;
    (
        lds.view_at(comptime!(spec.layouts[0]), start),
        lds.view_at(comptime!(spec.layouts[1]), start + A_BYTES),
    )
}

#[cube]
fn fill(
    a: &TensorMap,
    b: &TensorMap,
    lds: &Lds,
    grid: &Grid,
    full: &Barriers,
    empty: &Barriers,
    #[comptime] spec: Spec,
) {
    let mut count = 0usize;
    for origin in grid.tiles() {
        let spare = comptime!(usize::from(spec.has(Mistake::SpareCopy)));
        for step in 0..STEPS + spare * (count / STEPS) {
            if comptime!(spec.has(Mistake::ProducerAhead)) {
                empty.wait(count % STAGES, count / STAGES);
            } else if comptime!(!spec.has(Mistake::NoWaitForEmpty)) {
                empty.wait(count % STAGES, count / STAGES - 1);
            }
            let (left, right) = stage(lds, count, spec);
            full.expect(count % STAGES, comptime!(spec.expected_bytes()).runtime());
            let corner = Origin::at(origin.row(), step * SIDE);
            a.load(&corner, &left, full, count % STAGES);
            b.load(&Origin::at(step * SIDE, 0), &right, full, count % STAGES);
            count += 1;
        }
    }
    if comptime!(spec.form.is_pair && !spec.has(Mistake::NoLastWaits)) {
        for later in count..count + STAGES {
            empty.wait(later % STAGES, later / STAGES - 1);
        }
    }
}

#[cube]
fn release(empty: &Barriers, count: usize, #[comptime] spec: Spec) {
    sync_plane();
    let lane = UNIT_POS_PLANE as usize;
    if comptime!(spec.has(Mistake::LocalRelease)) {
        if lane == 0 {
            empty.arrive(count % STAGES);
        }
    } else if lane < comptime!(spec.cluster) {
        empty.arrive_in(count % STAGES, lane);
    }
}

#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "it is a kernel")]
fn ring(
    a: &TensorMap,
    b: &TensorMap,
    lds: &Lds,
    output: &mut View,
    grid: &Grid,
    word: u32,
    index: usize,
    #[comptime] spec: Spec,
) {
    let full = Barriers::new(STAGES, 1usize);
    let empty = Barriers::new(STAGES, comptime!(spec.releases()));
    produce(|| fill(a, b, lds, grid, &full, &empty, spec));
    let (product, held) = (
        comptime!(spec.product),
        comptime!(spec.product.accumulators()),
    );
    let mut count = 0usize;
    for origin in grid.tiles() {
        let mut sums = Tile::splat(held, 0.0);
        for _ in 0..STEPS {
            if comptime!(spec.has(Mistake::StalePhase)) {
                full.wait(count % STAGES, 0);
            } else if comptime!(!spec.has(Mistake::NoWaitForFull)) {
                full.wait(count % STAGES, count / STAGES);
            }
            let (left, right) = stage(lds, count, spec);
            let is_early = comptime!(spec.has(Mistake::EarlyRelease));
            if comptime!(spec.form.loads) {
                if is_early {
                    release(&empty, count, spec);
                }
                sums.accumulate(&left.first_window(held).load(), |sum, term| sum + term);
            } else {
                let pending = sums.start_product(&left, &right, product);
                if is_early {
                    release(&empty, count, spec);
                }
                sums = pending.finish();
            }
            if comptime!(!is_early) {
                release(&empty, count, spec);
            }
            count += 1;
        }
        let row = origin.row() * comptime!(usize::from(!spec.has(Mistake::OneDestination)));
        output.window(held, &Origin::at(row, 0)).stream(&sums);
        if comptime!(spec.has(Mistake::ReadsOwnStream)) {
            sync_cube();
            let _ = output.window(held, &origin).load();
        }
    }
    plant(word, index, comptime!(spec.form.mistake));
}

#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
fn plant(word: u32, index: usize, #[comptime] mistake: Mistake) {
    intrinsic!(|scope| edit(scope, mistake, word.value(scope), index.value(scope)))
}

/// Edits the expanded kernel to make `mistake`. `word` holds -3, and `index` holds 16.
fn edit(scope: &Scope, mistake: Mistake, word: Value, index: Value) {
    let fences = || find(scope, |it| it == Operation::FenceLds);
    let waits = || find(scope, |it| it == Operation::AwaitStores);
    let load = || find(scope, |it| matches!(it, Operation::LoadBox { .. }))[0];
    let spoil = |wanted| set_operand(scope, find(scope, wanted)[0], 1, word);
    match mistake {
        Mistake::NoInit => erase(scope, &find(scope, |it| it == Operation::InitBarrier)),
        Mistake::NoClusterBarrier => erase(scope, &find(scope, |it| it == Operation::SyncCluster)),
        Mistake::NoFenceAfterInit => erase(scope, &fences()[..1]),
        Mistake::NoFenceBeforeStore => erase(scope, &fences()[1..]),
        Mistake::NoWaitBetweenStores => erase(scope, &waits()[..1]),
        Mistake::NoLastWaitForStores => erase(scope, &waits()[waits().len() - 1..]),
        Mistake::RegistersKept => {
            let shrinks = |it| matches!(it, Operation::SetRegisters { grows: false, .. });
            erase(scope, &find(scope, shrinks))
        }
        Mistake::LoadOffVector => set_operand(scope, load(), 3, word),
        Mistake::LdsOffLine => set_address(scope, load(), index),
        Mistake::NegativeStore => {
            let stores = find(scope, |it| matches!(it, Operation::StoreBox { .. }));
            set_operand(scope, stores[0], 3, word)
        }
        Mistake::AbsentWorkgroup => spoil(|it| it == Operation::ArriveInCluster),
        Mistake::HugeByteCount => spoil(|it| it == Operation::ExpectBytes),
        Mistake::HugeArrivalCount => spoil(|it| it == Operation::InitBarrier),
        _ => {}
    }
}

/// A device on which each workgroup of `form` takes several tiles.
pub fn device(form: Form) -> Emulator {
    Emulator::new(Arch::Sm90).compute_units(1 + usize::from(form.is_pair))
}

/// The faults of a launch. If there are none, this also checks the result.
pub fn run_on(emulator: &Emulator, form: Form) -> Result<Vec<Fault>> {
    let (client, cluster) = (emulator.client(), 1 + usize::from(form.is_pair));
    let [m, n, k] = [TILES * cluster * ROWS, SIDE, STEPS * SIDE];
    let mut random = fastrand::Rng::with_seed(14);
    let mut draw = |count| Vec::from_iter((0..count).map(|_| bf16::from(random.i8(-4..5))));
    let (a, b) = (draw(m * k), draw(n * k));
    let input = TensorView::from_slice(&client, &a, &[m, k])?;
    let right = TensorView::from_slice(&client, &b, &[n, k])?.transpose()?;
    let result = TensorView::empty(&client, Format::F32, &[m, n])?;

    let mut plan = Plan::new(&client, [ROWS, SIDE], WAVES)?.with_producers(1, [cluster, 1])?;
    let boxes = [([ROWS, SIDE], Axis::Columns), ([SIDE; 2], Axis::Rows)]
        .map(|(shape, along)| Boxes::new(Format::Bf16, shape, along).unwrap());
    let spec = Spec {
        form,
        cluster,
        product: Product::new(&plan, [WAVES, 1], [Format::Bf16; 2])?,
        layouts: boxes.map(|it| it.layout().as_operand()),
    };
    let left = plan.tensor_map(&input, boxes[0], false)?;
    let right = plan.tensor_map(&right, boxes[1], true)?;
    let (lds, mut output) = (plan.lds_block(STAGES * STAGE_BYTES)?, plan.output(&result)?);
    plan.stream(&mut output, 4 * ROWS * SIDE);
    let (grid, word) = (plan.persistent_grid([m, n], 1, 1)?, -3i32 as u32);
    launch!(plan, ring(left, right, lds, output, grid, word, 16, spec))?;

    let faults = taken(emulator);
    if faults.is_empty() {
        let term = |row: usize, column: usize, step: usize| match form.loads {
            true => a[row * k + step].to_f32() * f32::from(step % SIDE == column),
            false => a[row * k + step].to_f32() * b[column * k + step].to_f32(),
        };
        let sum = |at: usize| (0..k).map(|step| term(at / n, at % n, step)).sum::<f32>();
        let expected = Vec::from_iter((0..m * n).map(sum));
        assert!(result.to_vec::<f32>(&client)? == expected, "{form:?}");
    } else {
        // A failed launch marks the outputs of its tensor maps as failed, but not their inputs.
        assert!(result.to_vec::<f32>(&client).is_err());
        assert!(input.to_vec::<bf16>(&client)? == a);
    }
    Ok(faults)
}
