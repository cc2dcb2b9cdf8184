//! One input set of a job on the device, and a check of some of its results against f64.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Activation, EpilogueSpec,
    Format::{self, E4m3, F32},
    Output, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::GroupedGemm;
use wavetile_suite::bench::{
    noise::{Input, spoil},
    spot::{Spot, ensure_near, sample},
};

use super::jobs::Job;

const BLOCK: usize = 128;
/// The rows and the columns of a result that are checked.
const SAMPLE: [usize; 2] = [12, 8];

/// An operand that is stored with K last. In fp8 it has a scale for each block.
struct Operand {
    values: Input,
    scales: Option<(Input, QuantizedTensor)>,
}

impl Operand {
    fn new(
        client: &Client,
        format: Format,
        lengths: &[usize],
        block: Block,
        number: usize,
    ) -> Result<Self> {
        let values = Input::new(client, format, lengths, number)?;
        let scales = (format == E4m3).then(|| {
            let scales = Input::new(client, F32, &block.scale_lengths(lengths), number + 1)?;
            let tensor = QuantizedTensor::new(&values.view, &scales.view, scheme(block)?)?;
            anyhow::Ok((scales, tensor))
        });
        Ok(Operand {
            scales: scales.transpose()?,
            values,
        })
    }

    fn at(&self, matrix: usize, row: usize, k: usize) -> f64 {
        let scale = self.scales.as_ref().map_or(1.0, |(scales, tensor)| {
            let height = tensor.scheme().block().lengths()[0].unwrap_or(1);
            scales.at(matrix, row / height, k / BLOCK)
        });
        scale * self.values.at(matrix, row, k)
    }
}

fn scheme(block: Block) -> Result<Scheme> {
    Ok(Scheme::new(E4m3, block, Recipe::DEFAULT)?)
}

pub struct Layer {
    pub gemm: GroupedGemm,
    pub epilogue: EpilogueSpec,
    a: Operand,
    b: Operand,
    /// The routing weight of each row.
    weights: Input,
    result: TensorView,
    result_scales: Option<TensorView>,
}

impl Layer {
    pub fn new(client: &Client, job: &Job, set: usize) -> Result<Self> {
        let ([of_a, of_result], [n, k], first) = (job.lengths(), job.weights, 5 * set);
        let a = Operand::new(client, job.formats[0], &of_a, Block::ROW_128, first)?;
        let of_b = [job.sizes.len(), n, k];
        let b = Operand::new(client, job.formats[1], &of_b, Block::SQUARE_128, first + 2)?;
        let weights = Input::new(client, F32, &[job.indices.len()], first + 4)?;
        let vector = |values: &[i32]| TensorView::from_slice(client, values, &[values.len()]);
        let (offsets, indices) = (vector(&job.offsets())?, vector(&job.indices)?);
        let mut gemm = match (&a.scales, &b.scales) {
            (Some(a), Some(b)) => GroupedGemm::quantized(&a.1, &b.1.transpose()?, &offsets),
            (_, Some(b)) => {
                GroupedGemm::quantized_weights(&a.values.view, &b.1.transpose()?, &offsets)
            }
            _ => GroupedGemm::new(&a.values.view, &b.values.view.transpose()?, &offsets),
        };

        let result = TensorView::empty(client, job.formats[2], &of_result)?;
        let (mut output, mut result_scales) = (Output::new(&result), None);
        if result.format() == E4m3 {
            let scales = TensorView::empty(client, F32, &Block::ROW_128.scale_lengths(&of_result))?;
            output = Output::quantized(&QuantizedTensor::new(
                &result,
                &scales,
                scheme(Block::ROW_128)?,
            )?);
            result_scales = Some(scales);
        }
        let epilogue = if job.is_gate {
            gemm = gemm.gathered(&indices);
            EpilogueSpec::new(output).gated(Activation::Silu)
        } else {
            EpilogueSpec::new(Output::scatter_sum(&result, &indices)).weighted(&weights.view)
        };
        Ok(Layer {
            gemm,
            epilogue,
            a,
            b,
            weights,
            result,
            result_scales,
        })
    }

    /// Overwrites the result, so that a launch that writes nothing fails its check.
    pub fn spoil(&self, client: &Client) -> Result<()> {
        spoil(client, &self.result)
    }

    /// Fails if the error of a sampled element is larger than rounding can explain.
    pub fn check(&self, client: &Client, job: &Job) -> Result<()> {
        let lengths = self.result.matrix_lengths();
        let [rows, columns] = [0, 1].map(|axis| sample(lengths[axis], SAMPLE[axis]));
        let mut spots = Vec::new();
        for row in rows {
            let read = |tensor: &TensorView| tensor.slice(0, row..row + 1)?.to_vec::<f32>(client);
            let (found, scales) = (
                read(&self.result)?,
                self.result_scales.as_ref().map(read).transpose()?,
            );
            for &column in &columns {
                let found = found[column] * scales.as_ref().map_or(1.0, |it| it[column / BLOCK]);
                spots.push(Spot {
                    place: [row, column],
                    found: found.into(),
                    expected: self.expected(job, row, column),
                });
            }
        }
        let rounding = if self.result_scales.is_some() {
            1.0 / 16.0
        } else {
            1.0 / 256.0
        };
        ensure_near(&spots, rounding, 0.01)
    }

    fn expected(&self, job: &Job, row: usize, column: usize) -> f64 {
        let (offsets, [n, k]) = (job.offsets(), job.weights);
        let sum = |routed: usize, of_a: usize, column: usize| {
            let expert = offsets.partition_point(|&start| start as usize <= routed) - 1;
            (0..k)
                .map(|i| self.a.at(0, of_a, i) * self.b.at(expert, column, i))
                .sum::<f64>()
        };
        if job.is_gate {
            let [gate, up] =
                [column, n / 2 + column].map(|it| sum(row, job.indices[row] as usize, it));
            return gate / (1.0 + (-gate).exp()) * up;
        }
        let routed = (0..job.indices.len()).filter(|&it| job.indices[it] as usize == row);
        routed
            .map(|it| self.weights.at(0, 0, it) * sum(it, it, column))
            .sum()
    }
}
