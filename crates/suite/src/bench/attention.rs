//! The tensors of an attention job, and a check of a few rows of its result against f64.

use std::fmt;

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile::{Descriptor, Format, TensorView};
use wavetile_kernels::Attention;

use super::{
    noise::Input,
    routing::shuffled,
    work::{Set, Work, Workspace},
};
use crate::attention::exact::attend;

/// The keys in a page.
const PAGE: usize = 16;

/// Where the keys and the values lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    /// In the format of the queries.
    Dense,
    /// Dense, with lengths on the device.
    Cut,
    /// In pages of this format, which are in random order.
    Paged(Format),
}

/// One attention. A causal one has as many queries as keys.
#[derive(Clone, Copy)]
pub struct Problem {
    /// The format of the queries and of the result.
    pub format: Format,
    /// Where the keys and the values lie.
    pub cache: Cache,
    /// The batch, the heads of the queries and of the keys, the queries, the keys and the depth.
    pub shape: [usize; 6],
    /// Whether each query sees only the keys up to its own position.
    pub is_causal: bool,
    /// Whether the queries of all the sequences are concatenated, with their offsets on the device.
    pub is_packed: bool,
}

impl Problem {
    fn cache_format(&self) -> Format {
        match self.cache {
            Cache::Paged(format) => format,
            _ => self.format,
        }
    }

    /// The bytes of the keys and the values.
    pub fn cache_bytes(&self) -> usize {
        let [batch, _, key_heads, _, keys, depth] = self.shape;
        (self.cache_format()).bytes_for(2 * batch * key_heads * keys * depth)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, heads, key_heads, queries, keys, depth] = self.shape;
        let mask = if self.is_causal { "causal" } else { "full" };
        write!(
            f,
            "{} {batch}x{heads}/{key_heads} {queries}x{keys} d{depth} {mask}",
            self.format
        )?;
        if self.is_packed {
            f.write_str(" packed")?;
        }
        match self.cache {
            Cache::Dense => f.write_str(" dense"),
            Cache::Cut => f.write_str(" with lengths"),
            Cache::Paged(format) => write!(f, " paged {format}"),
        }
    }
}

/// The tensors of one launch.
pub struct Tensors {
    problem: Problem,
    noise: [Input; 3],
    table: Vec<i32>,
    /// The queries, the keys and the values.
    pub inputs: [TensorView; 3],
    /// The result has the shape of the queries.
    pub result: TensorView,
}

impl Tensors {
    /// Each `number` gives different random values.
    pub fn new(client: &Client, problem: Problem, number: usize) -> Result<Self> {
        let [batch, heads, key_heads, queries, keys, depth] = problem.shape;
        let of_queries = match problem.is_packed {
            true => vec![batch * queries, heads, depth],
            false => vec![batch, heads, queries, depth],
        };
        let of_keys = match problem.cache {
            Cache::Paged(_) => [batch * keys / PAGE, PAGE, key_heads, depth],
            _ => [batch, key_heads, keys, depth],
        };
        let noise = [
            Input::new(client, problem.format, &of_queries, 3 * number)?,
            Input::new(client, problem.cache_format(), &of_keys, 3 * number + 1)?,
            Input::new(client, problem.cache_format(), &of_keys, 3 * number + 2)?,
        ];
        Ok(Tensors {
            problem,
            inputs: noise.each_ref().map(|it| it.view.clone()),
            noise,
            table: shuffled(batch * keys / PAGE),
            result: TensorView::empty(client, problem.format, &of_queries)?,
        })
    }

    /// The ready attention of these tensors, with no workspace yet.
    pub fn attention(&self, client: &Client) -> Result<Attention> {
        let ([batch, .., queries, keys, _], [q, k, v]) = (self.problem.shape, &self.inputs);
        let lengths = || TensorView::from_slice(client, &vec![keys as i32; batch], &[batch]);
        let mut attention = match self.problem.cache {
            Cache::Dense => Attention::new(q, k, v),
            Cache::Cut => Attention::new(q, k, v).key_lengths(&lengths()?),
            Cache::Paged(_) => {
                let table = TensorView::from_slice(client, &self.table, &[batch, keys / PAGE])?;
                Attention::new(q, k, v).paged(&table, &lengths()?)
            }
        };
        if self.problem.is_packed {
            let offsets = Vec::from_iter((0..=batch).map(|it| (it * queries) as i32));
            let offsets = TensorView::from_slice(client, &offsets, &[batch + 1])?;
            attention = attention.packed_queries(&offsets);
        }
        if k.format() != q.format() {
            let one = TensorView::from_slice(client, &[1.0_f32], &[1])?;
            attention = attention.cache_scales(&one, &one);
        }
        if self.problem.is_causal {
            attention = attention.causal();
        }
        Ok(attention)
    }

    /// Checks the results of two queries. Fails if an error is larger than rounding can explain.
    pub fn check(&self, client: &Client) -> Result<()> {
        let Problem {
            format,
            cache,
            shape: [batch, heads, key_heads, queries, keys, depth],
            is_causal,
            is_packed,
        } = self.problem;
        let row = |tensor: usize, row: usize| {
            Vec::from_iter((0..depth).map(|it| self.noise[tensor].at(0, row, it)))
        };
        for (sequence, head, query) in [(0, 1, queries / 3), (batch - 1, heads - 1, queries - 1)] {
            let key_head = head / (heads / key_heads);
            let key_row = |key: usize| match cache {
                Cache::Paged(_) => {
                    let page = self.table[(sequence * keys + key) / PAGE] as usize;
                    (page * PAGE + key % PAGE) * key_heads + key_head
                }
                _ => (sequence * key_heads + key_head) * keys + key,
            };
            let visible = if is_causal { query + 1 } else { keys };
            let [k, v] =
                [1, 2].map(|it| Vec::from_iter((0..visible).map(|key| row(it, key_row(key)))));
            let number = match is_packed {
                true => (sequence * queries + query) * heads + head,
                false => (sequence * heads + head) * queries + query,
            };
            let exact = attend(&row(0, number), &k, &v, |product, _| {
                Some(product / (depth as f64).sqrt())
            });
            let place = Descriptor::dense(&[depth])?.offset_by(number * depth)?;
            let found = self.result.with_descriptor(place)?.to_vec(client)?;
            exact.check_values(&found, format).with_context(|| {
                format!("WRONG RESULT: sequence {sequence}, head {head}, query {query}")
            })?;
        }
        Ok(())
    }
}

impl Work for Problem {
    fn shape(&self) -> String {
        let [batch, heads, key_heads, queries, keys, depth] = self.shape;
        format!("{batch} x {heads}/{key_heads} x {queries}/{keys} x {depth}")
    }

    fn bytes(&self) -> usize {
        let [batch, heads, _, queries, _, depth] = self.shape;
        self.cache_bytes() + self.format.bytes_for(2 * batch * heads * queries * depth)
    }

    fn flops(&self) -> usize {
        let [batch, heads, _, queries, keys, depth] = self.shape;
        // There are two products, and a causal mask hides half of each.
        (4 * batch * heads * queries * keys * depth) >> usize::from(self.is_causal)
    }

    fn smaller(&self) -> Option<Box<dyn Work>> {
        let mut smaller = *self;
        let [batch, _, _, queries, keys, _] = &mut smaller.shape;
        match (*batch, *keys) {
            (2.., _) => *batch /= 2,
            (_, 512..) => (*queries, *keys) = (queries.div_ceil(2), *keys / 2),
            _ => return None,
        }
        Some(Box::new(smaller))
    }

    fn set(&self, client: &Client, number: usize, workspace: &mut Workspace) -> Result<Set> {
        let tensors = Tensors::new(client, *self, number)?;
        let (attention, result) = (tensors.attention(client)?, tensors.result.clone());
        let bytes = attention.workspace_bytes(client, &result)?;
        let attention = attention.with_workspace(&workspace.of(client, bytes)?);
        Ok(Set {
            outputs: vec![result.clone()],
            launch: Box::new(move |client| Ok(attention.launch(client, &result)?)),
            check: Box::new(move |client| tensors.check(client)),
        })
    }
}
