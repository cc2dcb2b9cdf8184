//! Runs the GEMM or the grouped GEMM on quantised weights, and checks some results against f64.

use std::rc::Rc;

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Activation, EpilogueSpec, Error, Format, Output, TensorView, quant::QuantizedTensor,
};
use wavetile_kernels::{Gemm, GroupedGemm, Tuning, reorder_weights};
use wavetile_suite::bench::{
    noise::spoil,
    spot::{Spot, ensure_near, read, sample},
};

use super::{
    Entrant,
    jobs::Job,
    tensors::{noise, read_weights, weights},
};
use crate::{
    gemm::worker::Tune,
    timing::{Bench, OURS, Sampler},
};

/// The number of rows and of columns that are checked in a result.
const SAMPLE: [usize; 2] = [6, 8];
/// Candidates may need up to this many bytes of workspace.
const ROOM: usize = 1 << 30;

/// The options that say how our products run.
#[derive(clap::Args)]
pub struct Ways {
    /// Runs our GEMMs without a workspace.
    #[arg(long)]
    no_workspace: bool,
    /// Leaves our four-bit weights in the plain order.
    #[arg(long)]
    plain_order: bool,
    /// Also times every candidate tuning.
    #[arg(long, conflicts_with = "candidates")]
    tune_all: bool,
    #[command(flatten)]
    tune: Tune,
}

#[derive(Clone)]
enum Product {
    Dense(Gemm),
    Grouped(GroupedGemm),
}

impl Product {
    fn tuned(self, tuning: Tuning) -> Self {
        match self {
            Product::Dense(gemm) => Product::Dense(gemm.tuned(tuning)),
            Product::Grouped(gemm) => Product::Grouped(gemm.tuned(tuning)),
        }
    }

    fn with_workspace(self, workspace: &TensorView) -> Self {
        match self {
            Product::Dense(gemm) => Product::Dense(gemm.with_workspace(workspace)),
            Product::Grouped(gemm) => Product::Grouped(gemm.with_workspace(workspace)),
        }
    }

    fn workspace_bytes(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<usize, Error> {
        match self {
            Product::Dense(gemm) => gemm.workspace_bytes(client, epilogue),
            Product::Grouped(gemm) => gemm.workspace_bytes(client, epilogue),
        }
    }

    fn candidates(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<Vec<Tuning>, Error> {
        match self {
            Product::Dense(gemm) => gemm.candidates(client, epilogue),
            Product::Grouped(gemm) => gemm.candidates(client, epilogue),
        }
    }

    fn launch(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<(), Error> {
        match self {
            Product::Dense(gemm) => gemm.launch(client, epilogue),
            Product::Grouped(gemm) => gemm.launch(client, epilogue),
        }
    }
}

/// The tensors of one launch.
struct Set {
    product: Product,
    epilogue: EpilogueSpec,
    a: TensorView,
    weights: QuantizedTensor,
    result: TensorView,
}

/// Some columns of one row of a result.
struct Expected {
    row: usize,
    values: Vec<(usize, f64)>,
}

impl Set {
    fn new(client: &Client, job: &Job, may_reorder: bool) -> Result<Self> {
        let [of_a, of_result] = job.lengths();
        let (a, weights) = (noise(client, job.wide, &of_a)?, weights(client, job)?);
        // SiLU(gate) * up may overflow f16.
        let format = if job.routing.is_some() {
            Format::Bf16
        } else {
            job.wide
        };
        let result = TensorView::empty(client, format, &of_result)?;
        let reordered = (may_reorder && weights.codes().reordered().is_ok())
            .then(|| reorder_weights(client, &weights));
        let (b, epilogue) = (
            reordered
                .transpose()?
                .as_ref()
                .unwrap_or(&weights)
                .transpose()?,
            EpilogueSpec::new(Output::new(&result)),
        );
        let vector = |values: &[i32]| TensorView::from_slice(client, values, &[values.len()]);
        let (product, epilogue) = match &job.routing {
            None => (Product::Dense(Gemm::quantized_weights(&a, &b)), epilogue),
            Some(routing) => {
                let gemm = GroupedGemm::quantized_weights(&a, &b, &vector(&routing.offsets())?);
                let gemm = gemm.gathered(&vector(&routing.indices)?);
                (Product::Grouped(gemm), epilogue.gated(Activation::Silu))
            }
        };
        Ok(Set {
            product,
            epilogue,
            a,
            weights,
            result,
        })
    }

    /// A sample of the result, computed on the host from the stored codes and scales.
    fn expected(&self, client: &Client, job: &Job) -> Result<Vec<Expected>> {
        let ([rows, columns], mut expected) = (self.result.matrix_lengths(), Vec::new());
        for row in sample(rows, SAMPLE[0]) {
            let (mut token, mut expert) = (row, None);
            if let Some(routing) = &job.routing {
                token = routing.indices[row] as usize;
                expert = Some(routing.offsets().partition_point(|&it| it as usize <= row) - 1);
            }
            let a = read(client, &self.a, &[token])?;
            let sum = |column: usize| -> Result<f64> {
                let index = Vec::from_iter(expert.into_iter().chain([column]));
                let b = read_weights(client, job, &self.weights, &index)?;
                Ok(a.iter().zip(&b).map(|(a, b)| a * b.value()).sum())
            };
            let mut values = Vec::new();
            for column in sample(columns, SAMPLE[1]) {
                let mut value = sum(column)?;
                if expert.is_some() {
                    value *= sum(columns + column)? / (1.0 + (-value).exp());
                }
                values.push((column, value));
            }
            expected.push(Expected { row, values });
        }
        Ok(expected)
    }

    /// Fails if the error of a sampled element is larger than rounding can explain.
    fn check(&self, client: &Client, expected: &[Expected]) -> Result<()> {
        let mut spots = Vec::new();
        for Expected { row, values } in expected {
            let found = read(client, &self.result, &[*row])?;
            spots.extend(values.iter().map(|&(column, expected)| Spot {
                place: [*row, column],
                found: found[column],
                expected,
            }));
        }
        ensure_near(&spots, 1.0 / 128.0, 0.02)
    }
}

impl Ways {
    /// The tunings that were given, and then the candidates in their order.
    fn tunings(&self, client: &Client, set: &Set) -> Result<Vec<Tuning>> {
        let given = self.tune.tunings.iter().map(|it| it.parse::<Tuning>());
        let mut tunings = given.collect::<Result<Vec<_>, _>>()?;
        let count = if self.tune_all {
            usize::MAX
        } else {
            self.tune.candidates
        };
        if count > 0 {
            let mut product = set.product.clone();
            if !self.no_workspace {
                product = product.with_workspace(&TensorView::empty(client, Format::U8, &[ROOM])?);
            }
            let candidates = product.candidates(client, &set.epilogue)?;
            tunings.extend(candidates.into_iter().take(count));
        }
        Ok(tunings)
    }

    /// Our product with the tuning that it chooses, and then with each of the other tunings.
    pub fn entrants<'a>(
        &self,
        bench: &'a Bench,
        job: &Job,
        sets: usize,
    ) -> Result<Vec<Entrant<'a>>> {
        let client = &bench.client;
        let inputs: Rc<[Set]> = (0..sets)
            .map(|_| Set::new(client, job, !self.plain_order))
            .collect::<Result<_>>()?;
        let (first, expected) = (&inputs[0], inputs[0].expected(client, job)?);
        let sampler = |tuning: Option<Tuning>| -> Result<Sampler<'a>> {
            let tuned = |set: &Set| tuning.into_iter().fold(set.product.clone(), Product::tuned);
            let bytes = tuned(first).workspace_bytes(client, &first.epilogue)?;
            // The input sets share one workspace, as they do with cuBLAS.
            let workspace = (bytes > 0 && !self.no_workspace)
                .then(|| TensorView::empty(client, Format::U8, &[bytes]))
                .transpose()?;
            let lent = |set: &Set| workspace.iter().fold(tuned(set), Product::with_workspace);
            let (products, launched) =
                (Vec::from_iter(inputs.iter().map(lent)), Rc::clone(&inputs));
            let launch = move |set: usize| -> Result<()> {
                Ok(products[set].launch(client, &launched[set].epilogue)?)
            };
            // Launch once before the graph capture, so that a bad tuning does not fail inside the
            // capture.
            spoil(client, &first.result)?;
            launch(0)?;
            first.check(client, &expected)?;
            spoil(client, &first.result)?;
            let sampler = Sampler::new(client, sets, launch)?;
            first.check(client, &expected)?;
            Ok(sampler)
        };
        let mut entrants = vec![(OURS.to_owned(), sampler(None))];
        for tuning in self.tunings(client, first)? {
            entrants.push((format!("{OURS} {tuning}"), sampler(Some(tuning))));
        }
        Ok(entrants)
    }
}
