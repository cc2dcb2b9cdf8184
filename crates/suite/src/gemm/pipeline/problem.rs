//! A product of small integers, whose sums are exact in f32.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    EpilogueSpec,
    Format::{self, Bf16, F32},
    Output, PipelineSpec, Product, Schedule, Target, TensorView, Tiling,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, Tuning};

use crate::{
    device::integer_tolerance,
    gemm::tensor::{Bounded, DENSE, Order, Order::Columns, Tensor, integer, product},
};

/// A tile and its waves.
pub(crate) type Cut = ([usize; 2], [usize; 2]);

/// The smallest tile that uses `wgmma`, and a tile for which `wgmma` computes the transposed
/// product.
pub(crate) const UPRIGHT: Cut = ([64, 64], [4, 1]);
pub(crate) const SWAPPED: Cut = ([16, 64], [1, 4]);
/// The smallest tile that holds whole 1x128 blocks.
pub(super) const WIDE: Cut = ([64, 128], [4, 1]);

/// A and B as a linear layer has them, contiguous along K.
pub(crate) const fn along_k(a: Format, b: Format) -> [(Format, Order); 2] {
    [(a, DENSE), (b, Columns(0))]
}

pub(crate) const LAYER: [(Format, Order); 2] = along_k(Bf16, Bf16);

/// A two-stage tiling with 128 bytes of K in a stage, or fewer bytes if the device has too little LDS.
pub(crate) fn tiling(client: &Client, formats: [Format; 2], (tile, waves): Cut) -> Result<Tiling> {
    let target = Target::of(client)?;
    let instruction = Product::instruction_for(&target, formats);
    let fits = 2 * 128 * (tile[0] + tile[1]) < target.lds_limit;
    let bytes = if fits { 128 } else { 64 };
    Ok(Tiling {
        tile,
        waves,
        depth: bytes / instruction.formats[0].bytes(),
        stages: 2,
    })
}

pub(super) fn split(parts: usize) -> Schedule {
    Schedule {
        parts,
        ..Schedule::default()
    }
}

pub(super) struct Problem {
    pub a: Tensor,
    pub b: Tensor,
    pub gemm: Gemm,
    /// The result's batch axes, M and N.
    pub lengths: Vec<usize>,
    pub sums: Vec<f64>,
    name: String,
}

impl Problem {
    pub fn new(client: &Client, shape: [usize; 3], operands: [(Format, Order); 2]) -> Result<Self> {
        Self::batched(client, [&[], &[]], shape, operands)
    }

    /// A problem with these batch axes on A and on B. The shorter list must be a suffix of the longer
    /// one.
    pub fn batched(
        client: &Client,
        batches: [&[usize]; 2],
        shape @ [m, n, k]: [usize; 3],
        operands: [(Format, Order); 2],
    ) -> Result<Self> {
        let [a, b] = [(0, [m, k]), (1, [k, n])].map(|(side, matrix)| {
            let ((format, order), lengths) = (operands[side], [batches[side], &matrix].concat());
            Tensor::drawn(client, format, &lengths, order, integer)
        });
        let (a, b) = (a?, b?);
        let batch = batches[usize::from(batches[1].len() > batches[0].len())];
        Ok(Problem {
            gemm: Gemm::new(&a.view, &b.view),
            lengths: [batch, &[m, n]].concat(),
            sums: sums(&a.values, &b.values, batch, shape),
            name: format!("{m}x{n}x{k} of {operands:?} in batches of {batches:?}"),
            a,
            b,
        })
    }

    /// With a scale of 1, 2 or 3 for each 1x128 block of A and each 128x128 block of B.
    pub fn block_scaled(self, client: &Client, orders: [Order; 2]) -> Result<Self> {
        let a = with_scales(client, &self.a, Block::ROW_128, orders[0])?;
        let b = with_scales(client, &self.b, Block::SQUARE_128, orders[1])?;
        let ([m, k], [_, n]) = (self.a.view.matrix_lengths(), self.b.view.matrix_lengths());
        let batch = &self.lengths[..self.lengths.len() - 2];
        Ok(Problem {
            gemm: Gemm::quantized(&a.0, &b.0),
            sums: sums(&a.1, &b.1, batch, [m, n, k]),
            name: format!("{} with scales in {orders:?}", self.name),
            ..self
        })
    }

    pub fn tiling(&self, client: &Client, cut: Cut) -> Result<Tiling> {
        tiling(client, [&self.a, &self.b].map(|it| it.view.format()), cut)
    }

    pub fn tuning(&self, client: &Client, cut: Cut, schedule: Schedule) -> Result<Tuning> {
        Ok(Tuning {
            schedule,
            ..self.tiling(client, cut)?.into()
        })
    }

    pub fn pipeline(&self) -> PipelineSpec {
        PipelineSpec::new(&self.a.view, &self.b.view)
    }

    /// A dense f32 result that holds junk, and the epilogue that stores to it.
    pub fn result(&self, client: &Client) -> Result<(Tensor, EpilogueSpec)> {
        let d = Tensor::output(client, F32, &self.lengths, DENSE)?;
        let spec = EpilogueSpec::new(Output::new(&d.view));
        Ok((d, spec))
    }

    /// Checks the GEMM under the tuning of `cut` and `schedule`, with a dense f32 result.
    pub fn check(&self, client: &Client, cut: Cut, schedule: Schedule) -> Result<()> {
        self.check_tuned(client, self.tuning(client, cut, schedule)?, (F32, DENSE))
    }

    pub fn check_tuned(
        &self,
        client: &Client,
        tuning: Tuning,
        (format, order): (Format, Order),
    ) -> Result<()> {
        let d = Tensor::output(client, format, &self.lengths, order)?;
        let spec = EpilogueSpec::new(Output::new(&d.view));
        let largest = f64::from(format.largest());
        let sums = Vec::from_iter(self.sums.iter().map(|it| it.clamp(-largest, largest)));
        launch_in_workspace(client, &self.gemm.clone().tuned(tuning), &spec)
            .and_then(|()| d.expect_near(client, &bounded(client, &sums)))
            .with_context(|| format!("{} to {format} in {order:?} under {tuning}", self.name))
    }
}

/// `tensor` with a scale of 1, 2 or 3 for each `block`, and the values that it then has.
pub(crate) fn with_scales(
    client: &Client,
    tensor: &Tensor,
    block: Block,
    order: Order,
) -> Result<(QuantizedTensor, Vec<f64>)> {
    let lengths = Vec::from_iter(tensor.view.descriptor().lengths());
    let scales = Tensor::drawn(client, F32, &block.scale_lengths(&lengths), order, |rng| {
        rng.u8(1..=3).into()
    })?;
    let ([rows, columns], [down, across]) =
        (tensor.view.matrix_lengths(), scales.view.matrix_lengths());
    let height = if block == Block::ROW_128 { 1 } else { 128 };
    let values = tensor.values.iter().enumerate().map(|(i, value)| {
        let row = i / (rows * columns) * down + i / columns % rows / height;
        value * scales.values[row * across + i % columns / 128]
    });
    let scheme = Scheme::new(tensor.view.format(), block, Recipe::DEFAULT)?;
    let quantized = QuantizedTensor::new(&tensor.view, &scales.view, scheme)?;
    Ok((quantized, Vec::from_iter(values)))
}

fn sums(a: &[f64], b: &[f64], batch: &[usize], shape: [usize; 3]) -> Vec<f64> {
    let sums = product(a, b, batch.iter().product(), shape);
    sums.iter().map(|sum| sum.value).collect()
}

/// Sums of small integers, with the error that the device's matrix instructions may give them.
pub(super) fn bounded(client: &Client, sums: &[f64]) -> Vec<Bounded> {
    let error = integer_tolerance(client);
    sums.iter().map(|&value| Bounded { value, error }).collect()
}

/// A byte that makes a NaN of f32, f16, bf16, e4m3 and e5m2.
pub(crate) const NAN_BYTE: u8 = 0xff;

/// Launches `gemm` with exactly the workspace that it asks for, filled with NaN. Checks that the
/// bytes before and after the workspace are unchanged.
pub(super) fn launch_in_workspace(client: &Client, gemm: &Gemm, spec: &EpilogueSpec) -> Result<()> {
    const GUARD: usize = 48;
    let end = GUARD + gemm.workspace_bytes(client, spec)?;
    let memory = TensorView::from_slice(client, &vec![NAN_BYTE; end + GUARD], &[end + GUARD])?;
    let workspace = memory.slice(0, GUARD..end)?;
    gemm.clone()
        .with_workspace(&workspace)
        .launch(client, spec)?;
    let bytes = memory.to_vec::<u8>(client)?;
    ensure!(
        bytes[..GUARD] == [NAN_BYTE; GUARD] && bytes[end..] == [NAN_BYTE; GUARD],
        "it wrote outside its workspace"
    );
    Ok(())
}
