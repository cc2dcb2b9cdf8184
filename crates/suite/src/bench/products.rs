//! The jobs of the GEMM and the grouped GEMM. Their weights are stored as N x K, and their results
//! are bf16.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Activation, Axis, EpilogueSpec,
    Format::{self, Bf16, F32},
    Output, TensorView,
    quant::{QuantizedTensor, Scheme},
};
use wavetile_kernels::{Gemm, GroupedGemm, reorder_weights};

use super::{
    noise::Input,
    routing::{experts_per_token, offsets, route},
    spot::{Spot, ensure_near, read, sample},
    work::{Set, Work, Workspace},
};

/// The rows and the columns of a result that are checked.
const SAMPLE: [usize; 2] = [4, 6];

#[derive(Clone, Copy)]
pub(super) enum Operands {
    /// A and the weights have this format, and no scales.
    Both(Format),
    /// A is bf16. The weights have this format, and the epilogue applies a scale for each of their rows.
    ScaledWeights(Format),
    /// A is bf16, and the weights have blocks along K.
    QuantizedWeights(Scheme),
}

#[derive(Clone, Copy)]
pub(super) struct Dense {
    pub operands: Operands,
    /// M, N and K.
    pub lengths: [usize; 3],
}

impl Dense {
    /// The formats of A and of the weights.
    fn formats(&self) -> [Format; 2] {
        match self.operands {
            Operands::Both(format) => [format; 2],
            Operands::ScaledWeights(format) => [Bf16, format],
            Operands::QuantizedWeights(scheme) => [Bf16, scheme.format()],
        }
    }

    /// The format of the weights' scales, and how many each row of the weights has.
    fn scales(&self) -> Option<(Format, usize)> {
        match self.operands {
            Operands::Both(_) => None,
            Operands::ScaledWeights(_) => Some((F32, 1)),
            Operands::QuantizedWeights(scheme) => {
                let lengths = scheme.block().scale_lengths(&self.lengths[1..]);
                Some((scheme.scale_format(), lengths[1]))
            }
        }
    }
}

impl Work for Dense {
    fn shape(&self) -> String {
        self.lengths.map(|it| it.to_string()).join(" x ")
    }

    fn bytes(&self) -> usize {
        let ([m, n, k], [a, b]) = (self.lengths, self.formats());
        let scales = (self.scales()).map_or(0, |(format, count)| format.bytes_for(n * count));
        a.bytes_for(m * k) + b.bytes_for(n * k) + scales + Bf16.bytes_for(m * n)
    }

    fn flops(&self) -> usize {
        2 * self.lengths.iter().product::<usize>()
    }

    fn smaller(&self) -> Option<Box<dyn Work>> {
        let mut smaller = *self;
        let longest = (smaller.lengths.iter_mut().max()).filter(|it| **it > 256)?;
        *longest = (*longest / 2).next_multiple_of(128);
        Some(Box::new(smaller))
    }

    fn set(&self, client: &Client, number: usize, workspace: &mut Workspace) -> Result<Set> {
        let ([m, n, k], formats) = (self.lengths, self.formats());
        let input = |format, lengths: [usize; 2], place: usize| {
            Input::new(client, format, &lengths, 3 * number + place)
        };
        let (a, b) = (input(formats[0], [m, k], 0)?, input(formats[1], [n, k], 1)?);
        let scales = (self.scales())
            .map(|(format, count)| input(format, [n, count], 2))
            .transpose()?;
        let result = TensorView::empty(client, Bf16, &[m, n])?;
        let mut gemm = Gemm::new(&a.view, &b.view.transpose()?);
        let mut epilogue = EpilogueSpec::new(Output::new(&result));
        match (self.operands, &scales) {
            (Operands::QuantizedWeights(scheme), Some(scales)) => {
                let weights = QuantizedTensor::new(&b.view, &scales.view, scheme)?;
                let weights = reorder_weights(client, &weights)?;
                gemm = Gemm::quantized_weights(&a.view, &weights.transpose()?);
            }
            (_, Some(scales)) => epilogue = epilogue.scales(Axis::Columns, &scales.view.merge(0)?),
            (_, None) => {}
        }
        let bytes = gemm.workspace_bytes(client, &epilogue)?;
        let gemm = gemm.with_workspace(&workspace.of(client, bytes)?);
        let expected = move |row, column| {
            let scale = |place: usize| {
                let of = |it: &Input| it.at(0, column, place * it.view.matrix_lengths()[1] / k);
                scales.as_ref().map_or(1.0, of)
            };
            let product = |place| a.at(0, row, place) * b.at(0, column, place) * scale(place);
            (0..k).map(product).sum()
        };
        Ok(Set {
            outputs: vec![result.clone()],
            launch: Box::new(move |client| Ok(gemm.launch(client, &epilogue)?)),
            check: Box::new(move |client| check(client, &result, &expected)),
        })
    }
}

/// The first half of a mixture of experts in bf16: the gather, the product and SiLU(gate) * up.
#[derive(Clone, Copy)]
pub(super) struct Experts {
    /// The routed rows.
    pub rows: usize,
    pub experts: usize,
    /// The N and K of each expert's weights. N counts both halves.
    pub weights: [usize; 2],
}

impl Experts {
    fn tokens(&self) -> usize {
        self.rows / experts_per_token(self.experts)
    }
}

impl Work for Experts {
    fn shape(&self) -> String {
        let [n, k] = self.weights;
        format!("{} x {n} x {k}, {} experts", self.rows, self.experts)
    }

    fn bytes(&self) -> usize {
        let [n, k] = self.weights;
        Bf16.bytes_for(self.tokens() * k + self.experts * n * k + self.rows * n / 2)
    }

    fn flops(&self) -> usize {
        2 * self.rows * self.weights[0] * self.weights[1]
    }

    fn smaller(&self) -> Option<Box<dyn Work>> {
        // Each expert keeps the same number of rows.
        let (rows, experts) = (self.rows / 2, self.experts / 2);
        (experts >= 2).then(|| {
            Box::new(Experts {
                rows,
                experts,
                ..*self
            }) as _
        })
    }

    fn set(&self, client: &Client, number: usize, workspace: &mut Workspace) -> Result<Set> {
        let [n, k] = self.weights;
        let a = Input::new(client, Bf16, &[self.tokens(), k], 2 * number)?;
        let b = Input::new(client, Bf16, &[self.experts, n, k], 2 * number + 1)?;
        let lists = route(self.rows, self.experts, 0.0);
        let (offsets, indices) = (offsets(lists.iter().map(Vec::len)), lists.concat());
        let vector = |values: &[i32]| TensorView::from_slice(client, values, &[values.len()]);
        let result = TensorView::empty(client, Bf16, &[self.rows, n / 2])?;
        let epilogue = EpilogueSpec::new(Output::new(&result)).gated(Activation::Silu);
        let gemm = GroupedGemm::new(&a.view, &b.view.transpose()?, &vector(&offsets)?)
            .gathered(&vector(&indices)?);
        let bytes = gemm.workspace_bytes(client, &epilogue)?;
        let gemm = gemm.with_workspace(&workspace.of(client, bytes)?);
        let expected = move |row: usize, column| {
            let expert = offsets.partition_point(|&start| start as usize <= row) - 1;
            let [gate, up] = [column, n / 2 + column].map(|column| {
                let product = |it| a.at(0, indices[row] as usize, it) * b.at(expert, column, it);
                (0..k).map(product).sum::<f64>()
            });
            gate / (1.0 + (-gate).exp()) * up
        };
        Ok(Set {
            outputs: vec![result.clone()],
            launch: Box::new(move |client| Ok(gemm.launch(client, &epilogue)?)),
            check: Box::new(move |client| check(client, &result, &expected)),
        })
    }
}

/// Compares some elements of `result` with what `expected` gives for their row and column.
fn check(
    client: &Client,
    result: &TensorView,
    expected: impl Fn(usize, usize) -> f64,
) -> Result<()> {
    let ([rows, columns], mut spots) = (result.matrix_lengths(), Vec::new());
    for row in sample(rows, SAMPLE[0]) {
        let found = read(client, result, &[row])?;
        spots.extend(sample(columns, SAMPLE[1]).into_iter().map(|column| Spot {
            place: [row, column],
            found: found[column],
            expected: expected(row, column),
        }));
    }
    // The first tolerance is for rounding to bf16. The second is for the order and precision of
    // accumulation.
    ensure_near(&spots, 1.0 / 128.0, 0.02)
}
