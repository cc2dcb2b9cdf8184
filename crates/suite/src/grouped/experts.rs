//! Tokens and experts of small integers, with their products in f64.

use anyhow::Result;
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{Activation, EpilogueSpec, Format, TensorView, Tiling, quant::Block};
use wavetile_kernels::{GroupedGemm, Tuning};

use crate::{
    device::integer_tolerance,
    gemm::{
        pipeline::problem::{Cut, NAN_BYTE, tiling, with_scales},
        tensor::{Bounded, DENSE, Order, Tensor, integer},
    },
};

/// What an output holds before the launch.
pub(super) const UNTOUCHED: f32 = 77.0;

/// The tokens in an A whose rows are gathered.
pub(super) const TOKENS: usize = 23;

/// The number of rows in a result, and the offsets of their groups.
#[derive(Clone, Debug)]
pub(super) struct Routing {
    pub rows: usize,
    pub offsets: Vec<i32>,
    /// The token of each row.
    pub tokens: Vec<i32>,
}

impl Routing {
    /// Seeded tokens for `rows`. A few of them are out of range.
    pub fn new(rows: usize, offsets: &[i32]) -> Self {
        let mut rng = Rng::with_seed(rows as u64);
        let token = |row: usize| match row % 19 {
            5 => [-1, TOKENS as i32, i32::MAX, i32::MIN][row / 19 % 4],
            _ => rng.i32(0..TOKENS as i32),
        };
        Routing {
            rows,
            offsets: offsets.to_vec(),
            tokens: (0..rows).map(token).collect(),
        }
    }

    pub fn groups(&self) -> usize {
        self.offsets.len() - 1
    }

    /// A group with a negative bound is empty.
    pub fn group_of(&self, row: usize) -> Option<usize> {
        let holds =
            |bounds: &[i32]| bounds[0] >= 0 && (bounds[0]..bounds[1]).contains(&(row as i32));
        self.offsets.windows(2).position(holds)
    }

    pub fn token_of(&self, row: usize) -> Option<usize> {
        usize::try_from(self.tokens[row])
            .ok()
            .filter(|&token| token < TOKENS)
    }
}

pub(super) struct Experts {
    pub routing: Routing,
    pub a: Tensor,
    pub b: Tensor,
    pub offsets: TensorView,
    pub tokens: TensorView,
    pub gemm: GroupedGemm,
    is_gathered: bool,
    /// How far the device's sums of small integers may be from the exact ones.
    error: f64,
}

impl Experts {
    /// Each expert's weights are `n` x `k`. If `is_gathered`, A has a row for each token.
    pub fn new(
        client: &Client,
        routing: Routing,
        is_gathered: bool,
        [n, k]: [usize; 2],
        [a, b]: [(Format, Order); 2],
    ) -> Result<Self> {
        let rows = if is_gathered { TOKENS } else { routing.rows };
        let a = Tensor::drawn(client, a.0, &[rows, k], a.1, integer)?;
        let b = Tensor::drawn(client, b.0, &[routing.groups(), k, n], b.1, integer)?;
        let vector = |values: &[i32]| TensorView::from_slice(client, values, &[values.len()]);
        let (offsets, tokens) = (vector(&routing.offsets)?, vector(&routing.tokens)?);
        let experts = Experts {
            gemm: GroupedGemm::new(&a.view, &b.view, &offsets),
            error: integer_tolerance(client),
            routing,
            a,
            b,
            offsets,
            tokens,
            is_gathered,
        };
        Ok(experts.gathering())
    }

    /// With a scale for each block of B, and for each block of A if that is fp8.
    pub fn block_scaled(mut self, client: &Client) -> Result<Self> {
        let b;
        (b, self.b.values) = with_scales(client, &self.b, Block::SQUARE_128, Order::Columns(0))?;
        self.gemm = GroupedGemm::quantized_weights(&self.a.view, &b, &self.offsets);
        if self.a.view.format().bytes() == 1 {
            let a;
            (a, self.a.values) = with_scales(client, &self.a, Block::ROW_128, DENSE)?;
            self.gemm = GroupedGemm::quantized(&a, &b, &self.offsets);
        }
        // No product of two scales is above 9.
        self.error *= 9.0;
        Ok(self.gathering())
    }

    fn gathering(mut self) -> Self {
        if self.is_gathered {
            self.gemm = self.gemm.gathered(&self.tokens);
        }
        self
    }

    pub fn tiling(&self, client: &Client, cut: Cut) -> Result<Tiling> {
        tiling(client, [&self.a, &self.b].map(|it| it.view.format()), cut)
    }

    /// The product's element, for a `row` in `group`.
    pub fn sum(&self, group: usize, row: usize, column: usize) -> Bounded {
        let [k, n] = self.b.view.matrix_lengths();
        let source = match self.is_gathered {
            true => self.routing.token_of(row),
            false => Some(row),
        };
        let term =
            |row, i| self.a.values[row * k + i] * self.b.values[(group * k + i) * n + column];
        Bounded {
            value: source.map_or(0.0, |row| (0..k).map(|i| term(row, i)).sum()),
            error: self.error,
        }
    }

    /// The expected result, with `columns` columns. An element in a group is
    /// `element(group, row, column)`. Any other element keeps what the output held before.
    pub fn expected(
        &self,
        columns: usize,
        element: impl Fn(usize, usize, usize) -> Bounded,
    ) -> Vec<Bounded> {
        let untouched = Bounded {
            value: UNTOUCHED.into(),
            error: 0.0,
        };
        let at = |index: usize| {
            let (row, column) = (index / columns, index % columns);
            (self.routing.group_of(row)).map_or(untouched, |group| element(group, row, column))
        };
        (0..self.routing.rows * columns).map(at).collect()
    }

    /// For each token: the output's value `before` the launch, plus `element` in each of the token's
    /// rows.
    pub fn scattered(
        &self,
        columns: usize,
        before: f32,
        element: impl Fn(usize, usize, usize) -> Bounded,
    ) -> Vec<Bounded> {
        let routing = &self.routing;
        let at = |index: usize| {
            let rows =
                (0..routing.rows).filter(|&row| routing.token_of(row) == Some(index / columns));
            let terms = Vec::from_iter(
                rows.filter_map(|row| Some(element(routing.group_of(row)?, row, index % columns))),
            );
            let sum = Bounded::sum(terms.iter().map(|it| it.value).chain([before.into()]));
            Bounded {
                error: sum.error + terms.iter().map(|it| it.error).sum::<f64>(),
                ..sum
            }
        };
        (0..TOKENS * columns).map(at).collect()
    }

    /// Launches the GEMM with the tiling of `cut`. If `repacks` is set, the GEMM first copies A to a
    /// workspace, which starts out full of NaN.
    pub fn launch(
        &self,
        client: &Client,
        cut: Cut,
        repacks: bool,
        spec: &EpilogueSpec,
    ) -> Result<()> {
        let gemm = self.gemm.clone().tuned(Tuning {
            repacks: [repacks, false],
            ..self.tiling(client, cut)?.into()
        });
        launch_with_workspace(client, gemm, spec)
    }
}

/// Launches `gemm` with the workspace that it asks for.
pub(super) fn launch_with_workspace(
    client: &Client,
    gemm: GroupedGemm,
    spec: &EpilogueSpec,
) -> Result<()> {
    let bytes = gemm.workspace_bytes(client, spec)?;
    let workspace = TensorView::from_slice(client, &vec![NAN_BYTE; bytes], &[bytes])?;
    Ok(gemm.with_workspace(&workspace).launch(client, spec)?)
}

/// A matrix that holds [`UNTOUCHED`].
pub(super) fn output(client: &Client, format: Format, lengths: [usize; 2]) -> Result<Tensor> {
    Tensor::drawn(client, format, &lengths, DENSE, |_| UNTOUCHED)
}

pub(super) fn scaled(sum: Bounded, factor: f64) -> Bounded {
    Bounded::times(sum, Bounded::sum([factor]))
}

/// The gated result in `column` of `columns`. `z` gives any column of the product, before the
/// activation.
pub(super) fn gated(
    activation: Activation,
    [column, columns]: [usize; 2],
    z: impl Fn(usize) -> Bounded,
) -> Bounded {
    Bounded::times(z(column).activated(activation, true), z(columns + column))
}
