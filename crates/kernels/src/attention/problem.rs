//! Checks the tensors of an attention against each other, and brings them all into one form.

use cubecl::client::Client;
use wavetile::{Descriptor, Error, Extent, Format, Target, TensorView};

use super::Attention;

/// The greatest depth of a head.
const DEEPEST: usize = 256;

/// An attention whose tensors are all `[batch, heads, rows, columns]`. Packed sequences are a batch
/// of one, and pages take the place of the batch.
pub struct Problem<'a> {
    pub attention: &'a Attention,
    pub target: Target,
    /// The queries, the transposed keys and the values.
    pub operands: [TensorView; 3],
    pub result: TensorView,
    /// The log-sum-exp, as a tensor with a single column.
    pub log_sum_exp: Option<TensorView>,
    /// One for each head of the keys, and one for each head of the values.
    pub cache_scales: Option<[TensorView; 2]>,
    pub scale: f32,
    pub sequences: usize,
    /// The queries in a sequence, and in `keys` the keys that it has room for. For packed
    /// sequences, each is the mean.
    pub queries: usize,
    pub keys: usize,
    /// The heads of the queries that share one head of the keys.
    pub group: usize,
    /// Whether a descriptor can put those heads in consecutive rows.
    pub can_pack: bool,
}

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Attention { reason })
}

fn lengths_of(tensor: &TensorView) -> Vec<usize> {
    tensor.descriptor().lengths().collect()
}

fn check_lengths(
    what: &'static str,
    tensor: &TensorView,
    expected: Vec<usize>,
) -> Result<(), Error> {
    match lengths_of(tensor) {
        found if found == expected => Ok(()),
        found => Err(Error::Lengths {
            what,
            found,
            expected,
        }),
    }
}

/// The order of a tensor's axes, as the user gives it.
#[derive(Clone, Copy)]
enum Order {
    Dense,
    Packed,
    Paged,
}

impl Order {
    /// `tensor` as `[batch, heads, rows, depth]`.
    fn upright(self, what: &str, tensor: &TensorView) -> Result<TensorView, Error> {
        match (self, tensor.descriptor().rank()) {
            (Order::Dense, 4) => Ok(tensor.clone()),
            (Order::Packed, 3) => tensor.permute(&[1, 0, 2])?.broadcast(0, 1),
            (Order::Paged, 4) => with_static_rows(&tensor.permute(&[0, 2, 1, 3])?),
            _ => {
                let axes = match self {
                    Order::Dense => "[batch, heads, length, depth] unless they are packed or paged",
                    Order::Packed => "[tokens, heads, depth] when they are packed",
                    Order::Paged => "[pages, slots, heads, depth] when they are paged",
                };
                refuse(format!(
                    "the {what} have the lengths {:?}, but must be {axes}",
                    lengths_of(tensor)
                ))
            }
        }
    }
}

fn is_plain(tensor: &TensorView) -> bool {
    let descriptor = tensor.descriptor();
    descriptor.parts().len() == descriptor.rank() && !descriptor.is_padded()
}

/// The same pages with their size compiled into the kernel, which then finds a key's page by a shift.
fn with_static_rows(pages: &TensorView) -> Result<TensorView, Error> {
    if !is_plain(pages) {
        return Ok(pages.clone());
    }
    let descriptor = pages.descriptor();
    let (mut lengths, strides): (Vec<_>, Vec<_>) = descriptor
        .parts()
        .iter()
        .map(|it| (it.length, it.stride))
        .unzip();
    lengths[2] = Extent::Static(lengths[2].get());
    pages.with_descriptor(Descriptor::mixed(&lengths, &strides)?.offset_by(descriptor.start())?)
}

impl<'a> Problem<'a> {
    pub fn new(
        attention: &'a Attention,
        client: &Client,
        result: &TensorView,
    ) -> Result<Self, Error> {
        let [query_offsets, key_offsets, _, page_table] = attention.vectors();
        let of_queries = query_offsets.map_or(Order::Dense, |_| Order::Packed);
        let of_keys = match (key_offsets, page_table) {
            (None, None) => Order::Dense,
            (Some(_), None) => Order::Packed,
            (None, Some(_)) => Order::Paged,
            _ => return refuse("the keys cannot be both packed and paged".into()),
        };
        let [q, k, v] = &attention.tensors;
        check_formats(attention, result)?;
        let [queries, keys, values] = [
            of_queries.upright("queries", q)?,
            of_keys.upright("keys", k)?,
            of_keys.upright("values", v)?,
        ];
        let length = |tensor: &TensorView, axis| tensor.descriptor().length(axis);
        let (depths, [heads, key_heads]) = (
            [&queries, &values].map(|it| length(it, 3)),
            [&queries, &keys].map(|it| length(it, 1)),
        );
        let with_depth = |like: &TensorView, depth: usize| {
            let lengths = lengths_of(like);
            [&lengths[..lengths.len() - 1], &[depth]].concat()
        };
        check_lengths("tensor of keys", k, with_depth(k, depths[0]))?;
        check_lengths("tensor of values", v, with_depth(k, depths[1]))?;
        check_lengths("result", result, with_depth(q, depths[1]))?;
        if let Some(depth) = depths.iter().find(|it| !(1..=DEEPEST).contains(it)) {
            return refuse(format!("a head has a depth of 1 to {DEEPEST}, not {depth}"));
        }
        if key_heads == 0 || !heads.is_multiple_of(key_heads) {
            return refuse(format!(
                "the {heads} heads of the queries are not a multiple of the {key_heads} heads of the \
                 keys; check the order of the axes"
            ));
        }

        let [batch, rows] = [0, 2].map(|axis| length(&queries, axis));
        let sequences = query_offsets.map_or(batch, |it| it.descriptor().elements().max(1) - 1);
        check_vectors(attention, sequences)?;
        let room = match of_keys {
            Order::Dense => {
                check_lengths(
                    "tensor of keys",
                    k,
                    [&[sequences], &lengths_of(k)[1..]].concat(),
                )?;
                length(&keys, 2)
            }
            Order::Packed => length(&keys, 2).div_ceil(sequences.max(1)),
            Order::Paged => {
                length(&keys, 2).saturating_mul(page_table.map_or(0, |it| length(it, 1)))
            }
        };
        let log_sum_exp = attention.log_sum_exp.as_ref().map(|tensor| {
            let (what, all) = ("log-sum-exp", [batch, heads, rows]);
            tensor.check_format(what, &[Format::F32])?;
            check_lengths(
                what,
                tensor,
                all[usize::from(query_offsets.is_some())..].into(),
            )?;
            query_offsets
                .map_or(Ok(tensor.clone()), |_| tensor.broadcast(0, 1))?
                .broadcast(3, 1)
        });
        let (log_sum_exp, result) = (
            log_sum_exp.transpose()?,
            of_queries.upright("results", result)?,
        );
        let cache_scales = attention.cache_scales.as_ref().map(|[k, v]| {
            Ok::<_, Error>([for_each_head(k, key_heads)?, for_each_head(v, key_heads)?])
        });
        let scale = attention.scale.unwrap_or((depths[0] as f32).sqrt().recip());
        if !scale.is_finite() {
            return refuse(format!(
                "the scale of the scores is {scale}, but must be finite"
            ));
        }
        let can_pack = [&queries, &result]
            .into_iter()
            .chain(&log_sum_exp)
            .all(is_plain);
        Ok(Problem {
            attention,
            target: Target::of(client)?,
            can_pack,
            operands: [queries, keys.transpose()?, values],
            result,
            log_sum_exp,
            cache_scales: cache_scales.transpose()?,
            scale,
            sequences,
            queries: query_offsets.map_or(rows, |_| rows.div_ceil(sequences.max(1))),
            keys: room,
            group: (heads / key_heads).max(1),
        })
    }

    pub fn has_packed_queries(&self) -> bool {
        self.attention.query_offsets.is_some()
    }

    /// The slots in a page, if the keys are paged.
    pub fn page(&self) -> Option<usize> {
        let slots = self.operands[2].matrix_lengths()[0];
        self.attention.page_table.as_ref().map(|_| slots)
    }

    /// The lengths of the queries, with `packed` heads of each query in consecutive rows.
    pub fn packed_lengths(&self, packed: usize) -> [usize; 4] {
        let [batch, heads, rows, depth] =
            [0, 1, 2, 3].map(|it| self.operands[0].descriptor().length(it));
        [batch, heads / packed, rows * packed, depth]
    }
}

/// `tensor` with `packed` heads of each query in consecutive rows.
pub fn pack(tensor: &TensorView, packed: usize) -> Result<TensorView, Error> {
    match packed {
        1 => Ok(tensor.clone()),
        _ => tensor.split(1, packed)?.permute(&[0, 1, 3, 2, 4])?.merge(2),
    }
}

fn check_formats(attention: &Attention, result: &TensorView) -> Result<(), Error> {
    use Format::{Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32};
    let [q, k, v] = &attention.tensors;
    q.check_format("tensor of queries", &[F16, Bf16])?;
    let of_cache = [q.format(), E4m3, E5m2, E4m3Fnuz, E5m2Fnuz];
    k.check_format("tensor of keys", &of_cache)?;
    v.check_format("tensor of values", &of_cache)?;
    result.check_format("result", &[F32, F16, Bf16])
}

fn check_vectors(attention: &Attention, sequences: usize) -> Result<(), Error> {
    let pages = attention
        .page_table
        .as_ref()
        .map_or(0, |it| it.matrix_lengths()[1]);
    let expected = [
        ("vector of query offsets", vec![sequences + 1]),
        ("vector of key offsets", vec![sequences + 1]),
        ("vector of key lengths", vec![sequences]),
        ("page table", vec![sequences, pages]),
    ];
    for (tensor, (what, lengths)) in attention.vectors().into_iter().zip(expected) {
        if let Some(tensor) = tensor {
            tensor.check_format(what, &[Format::I32, Format::U32, Format::I64])?;
            check_lengths(what, tensor, lengths)?;
        }
    }
    Ok(())
}

/// A vector with one scale for each of the `heads`, from such a vector or a single value.
fn for_each_head(scales: &TensorView, heads: usize) -> Result<TensorView, Error> {
    let (what, descriptor) = ("tensor of scales", scales.descriptor());
    scales.check_format(
        what,
        &[Format::F32, Format::F16, Format::Bf16, Format::E8m0],
    )?;
    if descriptor.elements() == 1 && is_plain(scales) {
        return scales
            .with_descriptor(Descriptor::new(&[heads], &[0])?.offset_by(descriptor.start())?);
    }
    check_lengths(what, scales, vec![heads]).map(|()| scales.clone())
}
