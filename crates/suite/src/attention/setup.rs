//! Builds the tensors of one attention from its description, runs it, and checks the result.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{Descriptor, Format, Origin, Overflow, TensorView, View};
use wavetile_kernels::{
    Attention,
    attention::{AttentionTiling, Pair, ScoreFunction, ScoreFunctionExpand},
};

use super::exact::{Row, attend};
use crate::{reference, windows::harness::UNWRITTEN};

/// Where the keys of the sequences lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys {
    /// In a dense batch, so every sequence has the same number of keys.
    Dense,
    /// In a dense batch, with each sequence's length in a tensor on the device.
    Cut,
    Packed,
    /// In pages of this many slots, in random order.
    Paged(usize),
}

/// One attention. Every slot that holds no key or value holds NaN.
#[derive(Clone, Debug)]
pub struct Setup {
    pub format: Format,
    pub cache: Format,
    /// The number of query heads, and of key heads.
    pub heads: [usize; 2],
    /// The head dimension of the keys, and of the values.
    pub depths: [usize; 2],
    /// The number of queries and of keys in each sequence.
    pub sequences: Vec<[usize; 2]>,
    pub packs_queries: bool,
    pub keys: Keys,
    pub window: [usize; 2],
    pub scale: Option<f32>,
    /// Whether the attention uses the score function [`Slopes`].
    pub has_slopes: bool,
    /// Whether the values are contiguous along the keys, and not along the depth.
    pub transposes_values: bool,
    /// Whether the attention must split the keys among workgroups, which needs a workspace.
    pub splits: bool,
    pub tiling: Option<AttentionTiling>,
    pub seed: u64,
}

impl Default for Setup {
    fn default() -> Self {
        Setup {
            format: Format::Bf16,
            cache: Format::Bf16,
            heads: [2, 1],
            depths: [64; 2],
            sequences: Vec::new(),
            packs_queries: false,
            keys: Keys::Dense,
            window: [usize::MAX; 2],
            scale: None,
            has_slopes: false,
            transposes_values: false,
            splits: false,
            tiling: None,
            seed: 1,
        }
    }
}

/// ALiBi's bias, plus a term that depends on every other field of a query-key pair, so that a wrong
/// field changes the result.
#[derive(CubeLaunch, CubeType)]
struct Slopes {
    of_heads: View,
}

#[cube]
impl ScoreFunction for Slopes {
    fn apply(&self, score: f32, pair: &Pair) -> f32 {
        let slope = self.of_heads.load_scalar(&Origin::at(0, pair.head));
        let term = (pair.sequence + 2 * pair.query + 3 * pair.key) % 5;
        score - slope * f32::cast_from(pair.distance).abs() + f32::cast_from(term)
    }
}

/// A dense tensor on the host, whose values are exact in its format.
struct Host {
    format: Format,
    lengths: Vec<usize>,
    values: Vec<f32>,
}

impl Host {
    fn filled(format: Format, lengths: &[usize], value: f32) -> Self {
        let values = vec![value; lengths.iter().product()];
        Host {
            format,
            lengths: lengths.into(),
            values,
        }
    }

    /// Fills row `row` with random values, and returns them times `scale`.
    fn draw(&mut self, row: usize, scale: f32, rng: &mut fastrand::Rng) -> Vec<f64> {
        let depth = self.lengths[self.lengths.len() - 1];
        let drawn = Vec::from_iter((0..depth).map(|_| (4.0 * rng.f32() - 2.0) / scale));
        let bytes = reference::encode(&drawn, self.format, Overflow::Saturate);
        let rounded = reference::decode(&bytes, self.format);
        self.values[row * depth..][..depth].copy_from_slice(&rounded);
        rounded
            .into_iter()
            .map(|it| f64::from(it) * f64::from(scale))
            .collect()
    }

    fn upload(&self, client: &Client) -> Result<TensorView> {
        let bytes = reference::encode(&self.values, self.format, Overflow::NonFinite);
        Ok(TensorView::dense(
            &client.create_from_slice(&bytes),
            self.format,
            &self.lengths,
        )?)
    }
}

fn integers(client: &Client, values: &[usize], lengths: &[usize]) -> Result<TensorView> {
    let values = Vec::from_iter(values.iter().map(|&it| it as i32));
    Ok(TensorView::from_slice(client, &values, lengths)?)
}

/// One spare token lies before the first sequence, and one after the last. They belong to no sequence.
const SPARE: usize = 1;

impl Setup {
    /// Where each sequence's queries (0) or keys (1) start if they are packed, and where the last end.
    fn offsets(&self, side: usize) -> Vec<usize> {
        let ends = self.sequences.iter().scan(SPARE, |end, it| {
            *end += it[side];
            Some(*end)
        });
        [SPARE].into_iter().chain(ends).collect()
    }

    fn longest(&self, side: usize) -> usize {
        self.sequences.iter().map(|it| it[side]).max().unwrap_or(0)
    }

    /// The same tensor with its keys contiguous, in a buffer of its own.
    fn transposed(&self, client: &Client, values: &TensorView) -> Result<TensorView> {
        let mut order = Vec::from_iter(0..values.descriptor().rank());
        let keys = match self.keys {
            Keys::Dense | Keys::Cut => 2,
            Keys::Packed => 0,
            Keys::Paged(_) => 1,
        };
        let last = order.len() - 1;
        order.swap(keys, last);
        let swapped = values.permute(&order)?;
        let copy = TensorView::empty(
            client,
            self.cache,
            &Vec::from_iter(swapped.descriptor().lengths()),
        )?;
        wavetile_kernels::convert(client, &swapped, &copy, Overflow::NonFinite)?;
        Ok(copy.permute(&order)?)
    }

    /// Runs it, and compares every element of the result and of the log-sum-exp with f64.
    pub fn check(&self, client: &Client) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let ([heads, key_heads], count) = (self.heads, self.sequences.len());
        let ([query_offsets, key_offsets], [queries, keys]) = (
            [0, 1].map(|it| self.offsets(it)),
            [0, 1].map(|it| self.longest(it)),
        );
        let page = if let Keys::Paged(slots) = self.keys {
            slots
        } else {
            1
        };
        let (capacity, width) = (
            keys + 3 * usize::from(self.keys == Keys::Cut),
            keys.div_ceil(page) + 1,
        );
        let mut table = Vec::from_iter(0..count * width);
        rng.shuffle(&mut table);

        let of_queries = match self.packs_queries {
            true => vec![query_offsets[count] + SPARE, heads],
            false => vec![count, heads, queries],
        };
        let query_row = |sequence: usize, head: usize, query: usize| match self.packs_queries {
            true => (query_offsets[sequence] + query) * heads + head,
            false => (sequence * heads + head) * queries + query,
        };
        let of_keys = match self.keys {
            Keys::Dense | Keys::Cut => vec![count, key_heads, capacity],
            Keys::Packed => vec![key_offsets[count] + SPARE, key_heads],
            Keys::Paged(_) => vec![table.len(), page, key_heads],
        };
        let key_row = |sequence: usize, head: usize, key: usize| match self.keys {
            Keys::Dense | Keys::Cut => (sequence * key_heads + head) * capacity + key,
            Keys::Packed => (key_offsets[sequence] + key) * key_heads + head,
            Keys::Paged(_) => {
                (table[sequence * width + key / page] * page + key % page) * key_heads + head
            }
        };
        let tensor = |format, outer: &[usize], depth, value| {
            Host::filled(format, &[outer, &[depth]].concat(), value)
        };
        let mut q = tensor(self.format, &of_queries, self.depths[0], f32::NAN);
        let [mut k, mut v] = self
            .depths
            .map(|depth| tensor(self.cache, &of_keys, depth, f32::NAN));
        let is_scaled = self.cache != self.format;
        let key_scales = Vec::from_iter((0..key_heads).map(|it| {
            if is_scaled {
                0.03 + it as f32 / 64.0
            } else {
                1.0
            }
        }));
        let value_scale = if is_scaled { 0.02 } else { 1.0 };
        let slopes = Vec::from_iter((1..=heads).map(|it| it as f32 / 64.0));
        let scale = self
            .scale
            .map_or((self.depths[0] as f64).sqrt().recip(), f64::from);

        let mut expected = Vec::new();
        for (sequence, &[queries, keys]) in self.sequences.iter().enumerate() {
            for (key_head, &key_scale) in key_scales.iter().enumerate() {
                let rows = || (0..keys).map(|key| key_row(sequence, key_head, key));
                let key_rows = Vec::from_iter(rows().map(|row| k.draw(row, key_scale, &mut rng)));
                let value_rows =
                    Vec::from_iter(rows().map(|row| v.draw(row, value_scale, &mut rng)));
                let group = heads / key_heads;
                for (head, query) in
                    (0..group * queries).map(|it| (key_head * group + it % group, it / group))
                {
                    let row = query_row(sequence, head, query);
                    let score = |product: f64, key: usize| {
                        let distance = (query + keys) as i128 - (queries + key) as i128;
                        let term = (sequence + 2 * query + 3 * key) % 5;
                        let bias = term as f64 - f64::from(slopes[head]) * distance.abs() as f64;
                        (distance <= self.window[0] as i128 && -distance <= self.window[1] as i128)
                            .then_some(product * scale + if self.has_slopes { bias } else { 0.0 })
                    };
                    let exact = attend(&q.draw(row, 1.0, &mut rng), &key_rows, &value_rows, score);
                    let place = match self.packs_queries {
                        true => head * of_queries[0] + row / heads,
                        false => row,
                    };
                    expected.push((row, place, exact));
                }
            }
        }

        let mut values = v.upload(client)?;
        if self.transposes_values {
            values = self.transposed(client, &values)?;
        }
        let result = tensor(self.format, &of_queries, self.depths[1], UNWRITTEN).upload(client)?;
        let junk = result.to_vec::<f32>(client)?;
        let of_sums = if self.packs_queries {
            vec![heads, of_queries[0]]
        } else {
            of_queries
        };
        let sums = Host::filled(Format::F32, &of_sums, UNWRITTEN).upload(client)?;
        let mut attention = Attention::new(&q.upload(client)?, &k.upload(client)?, &values)
            .window(self.window[0], self.window[1])
            .log_sum_exp(&sums);
        if self.packs_queries {
            attention = attention.packed_queries(&integers(client, &query_offsets, &[count + 1])?);
        }
        let lengths = integers(
            client,
            &Vec::from_iter(self.sequences.iter().map(|it| it[1])),
            &[count],
        )?;
        attention = match self.keys {
            Keys::Dense => attention,
            Keys::Cut => attention.key_lengths(&lengths),
            Keys::Packed => attention.packed_keys(&integers(client, &key_offsets, &[count + 1])?),
            Keys::Paged(_) => {
                attention.paged(&integers(client, &table, &[count, width])?, &lengths)
            }
        };
        if is_scaled {
            let of_keys = TensorView::from_slice(client, &key_scales, &[key_heads])?;
            attention = attention.cache_scales(
                &of_keys,
                &TensorView::from_slice(client, &[value_scale], &[1, 1])?,
            );
        }
        if let Some(scale) = self.scale {
            attention = attention.scale(scale);
        }
        if let Some(tiling) = self.tiling {
            attention = attention.tiled(tiling);
        }
        if self.splits {
            let bytes = attention.workspace_bytes(client, &result)?;
            ensure!(bytes > 0, "the keys are not split");
            // Any dense tensor will do, even the four-bit elements at the end of a buffer.
            let buffer = Host::filled(Format::F32, &[bytes / 4 + 4], f32::NAN).upload(client)?;
            let end = Descriptor::dense(&[2 * bytes])?.offset_by(32)?;
            attention = attention.with_workspace(&buffer.reinterpreted(Format::U4, end)?);
        }
        match self.has_slopes {
            true => attention.launch_with::<Slopes>(client, &result, |plan| {
                Ok(SlopesLaunch::new(plan.input(&TensorView::from_slice(
                    client,
                    &slopes,
                    &[heads],
                )?)?))
            }),
            false => attention.launch(client, &result),
        }?;
        self.compare(
            result.to_vec(client)?,
            &junk,
            &sums.to_vec(client)?,
            &expected,
        )
    }

    /// For each query, `expected` has its row in the result, its index in the log-sum-exp, and its
    /// values.
    fn compare(
        &self,
        mut result: Vec<f32>,
        junk: &[f32],
        sums: &[f32],
        expected: &[(usize, usize, Row)],
    ) -> Result<()> {
        let depth = self.depths[1];
        for (row, place, exact) in expected {
            let found = &mut result[row * depth..][..depth];
            exact
                .check_values(found, self.format)
                .and(exact.check_log_sum_exp(sums[*place]))
                .map_err(|error| error.context(format!("row {row} of {self:?}")))?;
            found.copy_from_slice(&junk[..depth]);
        }
        ensure!(
            result == junk,
            "a token of no sequence was written in {self:?}"
        );
        Ok(())
    }
}
