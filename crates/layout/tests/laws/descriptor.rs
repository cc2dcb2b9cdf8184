//! A descriptor against a table of offsets that is transformed entry by entry.

use std::collections::{HashMap, HashSet};

use proptest::prelude::*;
use wavetile_layout::{Descriptor, Error, Extent, Format, LdsLayout, descriptor::share_bytes};

use crate::{extent, indices, seeded};

#[derive(Clone)]
struct Table {
    lengths: Vec<usize>,
    /// Padding has no entry.
    offsets: HashMap<Vec<usize>, usize>,
}

impl Table {
    /// The table of `lengths` whose entry at each index is this one's at `old(index)`.
    fn reindexed(&self, lengths: Vec<usize>, old: impl Fn(&mut Vec<usize>)) -> Table {
        let entry = |index: Vec<usize>| {
            let mut source = index.clone();
            old(&mut source);
            Some((index, *self.offsets.get(&source)?))
        };
        Table {
            offsets: indices(&lengths).into_iter().filter_map(entry).collect(),
            lengths,
        }
    }
}

type Axis = (usize, usize, bool, bool);

fn axes() -> impl Strategy<Value = Vec<Axis>> {
    prop::collection::vec(
        (1..5_usize, 0..30_usize, any::<bool>(), any::<bool>()),
        1..5,
    )
}

fn build(axes: &[Axis]) -> (Descriptor, Table) {
    let lengths: Vec<_> = axes.iter().map(|axis| extent(axis.0, axis.2)).collect();
    let strides: Vec<_> = axes.iter().map(|axis| extent(axis.1, axis.3)).collect();
    let descriptor = Descriptor::mixed(&lengths, &strides).unwrap();
    let lengths: Vec<_> = axes.iter().map(|axis| axis.0).collect();
    let entry = |index: Vec<usize>| {
        let offset = index.iter().zip(axes).map(|(i, axis)| i * axis.1).sum();
        (index, offset)
    };
    (
        descriptor,
        Table {
            offsets: indices(&lengths).into_iter().map(entry).collect(),
            lengths,
        },
    )
}

const KINDS: usize = 8;

/// Applies one transform, chosen by three numbers, to both the descriptor and the table. The
/// descriptor may refuse it.
fn transform(
    descriptor: &Descriptor,
    table: &Table,
    [kind, a, b]: [usize; 3],
) -> Result<(Descriptor, Table), Error> {
    let mut lengths = table.lengths.clone();
    let (rank, axis) = (lengths.len(), a % lengths.len());
    Ok(match kind % KINDS {
        0 => {
            let start = b % lengths[axis];
            lengths[axis] = 1 + b / 7 % (lengths[axis] - start);
            let sliced = descriptor.slice(axis, start..start + lengths[axis])?;
            (
                sliced,
                table.reindexed(lengths, |index| index[axis] += start),
            )
        }
        1 => {
            let mut order: Vec<_> = (0..rank).collect();
            order.rotate_left(axis);
            order.swap(0, b % rank);
            let lengths = order.iter().map(|&old| lengths[old]).collect();
            let old = |index: &mut Vec<usize>| {
                for (coordinate, &old) in index.clone().into_iter().zip(&order) {
                    index[old] = coordinate;
                }
            };
            (descriptor.permute(&order)?, table.reindexed(lengths, old))
        }
        2 => {
            let inner = 1 + b % 3;
            let split = descriptor.split(axis, extent(inner, b % 2 == 0))?;
            lengths[axis] /= inner;
            lengths.insert(axis + 1, inner);
            (
                split,
                table.reindexed(lengths, |index| {
                    index[axis] = index[axis] * inner + index.remove(axis + 1)
                }),
            )
        }
        3 => {
            let merged = descriptor.merge(axis)?;
            let inner = lengths.remove(axis + 1);
            lengths[axis] *= inner;
            let old = |index: &mut Vec<usize>| {
                index.insert(axis + 1, index[axis] % inner);
                index[axis] /= inner;
            };
            (merged, table.reindexed(lengths, old))
        }
        4 | 5 => {
            let (before, after) = (b % 3, b / 3 % 3);
            lengths[axis] += before + after;
            let old = |index: &mut Vec<usize>| index[axis] = index[axis].wrapping_sub(before);
            (
                descriptor.pad(axis, before, after)?,
                table.reindexed(lengths, old),
            )
        }
        6 => {
            let (taps, steps) = (1 + b % 3, [1 + b / 3 % 3, 1 + b / 9 % 2]);
            let positions = lengths[axis].saturating_sub((taps - 1) * steps[1] + 1) / steps[0] + 1;
            let embedded = descriptor.embed(axis, &[positions, taps], &steps)?;
            lengths.splice(axis..=axis, [positions, taps]);
            let old = |index: &mut Vec<usize>| {
                index[axis] = index[axis] * steps[0] + index.remove(axis + 1) * steps[1];
            };
            (embedded, table.reindexed(lengths, old))
        }
        _ => {
            let (axis, length) = (a % (rank + 1), 1 + b % 3);
            let wider = descriptor.broadcast(axis, extent(length, b % 2 == 0))?;
            lengths.insert(axis, length);
            (
                wider,
                table.reindexed(lengths, |index| _ = index.remove(axis)),
            )
        }
    })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_descriptor_agrees_with_an_index_loop_after_any_chain_of_transforms(
        axes in axes(),
        chain in prop::collection::vec(prop::array::uniform3(0..1000_usize), 0..8),
    ) {
        let (mut descriptor, mut table) = build(&axes);
        let source = descriptor;
        for choice in chain {
            match transform(&descriptor, &table, choice) {
                Ok(next) => (descriptor, table) = next,
                // A permutation is always possible. The other transforms may lack a suitable axis, a
                // factor, or room.
                Err(error) => prop_assert!(choice[0] % KINDS != 1, "{error}"),
            }
        }
        prop_assert_eq!(descriptor.lengths().collect::<Vec<_>>(), table.lengths.clone());
        let all = indices(&table.lengths);
        let places: Vec<_> = all.iter().map(|index| table.offsets.get(index).copied()).collect();
        prop_assert_eq!(descriptor.places().collect::<Vec<_>>(), places.clone());
        for (index, &place) in all.iter().zip(&places) {
            prop_assert_eq!(descriptor.offset(index), place);
        }
        let in_order: Vec<_> = places.iter().flatten().copied().collect();
        prop_assert_eq!(descriptor.offsets().collect::<Vec<_>>(), in_order.clone());

        let span = in_order.iter().max().map_or(0, |last| last + 1);
        let repeats = in_order.iter().collect::<HashSet<_>>().len() < in_order.len();
        if descriptor.is_padded() {
            // The descriptor's answers to these questions may be conservative.
            prop_assert!((span..=source.span()).contains(&descriptor.span()), "{descriptor}");
            prop_assert!(in_order.iter().all(|&offset| descriptor.start() <= offset));
            prop_assert!(descriptor.overlaps_itself() || !repeats, "{descriptor}");
            prop_assert!((0..descriptor.rank()).any(|axis| descriptor.stride(axis).is_none()));
        } else {
            prop_assert_eq!((descriptor.span(), descriptor.overlaps_itself()), (span, repeats));
        }
        let one = Descriptor::dense(&[1]).unwrap();
        for &offset in in_order.iter().take(20) {
            prop_assert!(share_bytes((&descriptor, 2, 0), (&one, 2, 2 * offset)), "{descriptor}");
        }
    }
}

#[test]
fn spans_past_four_gibibytes_are_exact() {
    let tall = Descriptor::new(&[8_400_000, 512], &[512, 1]).unwrap();
    assert_eq!(tall.span(), 4_300_800_000);
    let spread = Descriptor::new(&[3, 16], &[1 << 31, 1]).unwrap();
    assert_eq!(spread.offset(&[2, 0]), Some(4_294_967_296));
}

#[test]
fn a_span_that_overflows_is_refused() {
    for (lengths, strides) in [([3, 3], [usize::MAX / 2, 1]), ([1 << 40, 1 << 40], [0, 0])] {
        assert!(matches!(
            Descriptor::new(&lengths, &strides),
            Err(Error::TooLarge { .. })
        ));
    }
    assert!(matches!(
        Descriptor::dense(&[1 << 30; 6]),
        Err(Error::TooLarge { .. })
    ));
}

#[test]
fn a_refused_transform_names_its_cause() {
    let matrix = Descriptor::dense(&[4, 6]).unwrap();
    let uneven = matrix.transpose().unwrap().merge(0).unwrap();
    for (refused, cause) in [
        (matrix.slice(0, 2..5), "2..5 is not within axis 0"),
        (
            matrix.permute(&[0, 0]),
            "[0, 0] does not name each axis once",
        ),
        (matrix.split(1, 4), "4 does not divide axis 1"),
        (matrix.merge(1), "no axis 2"),
        (uneven.slice(0, 0..1), "uneven merge"),
        (uneven.pad(0, 1, 1), "uneven merge"),
        (matrix.pad(2, 1, 1), "no axis 2"),
        (matrix.pad(0, usize::MAX, 1), "counts or spans more than"),
        (matrix.pad(0, 1, 0).unwrap().pad(0, 0, 1), "padded already"),
        (matrix.broadcast(0, 2).unwrap().pad(0, 1, 1), "is broadcast"),
        (
            (0..4).try_fold(Descriptor::dense(&[2; 4]).unwrap(), |it, axis| {
                it.pad(axis, 1, 1)
            }),
            "3 axes are padded already",
        ),
        (
            matrix.embed(1, &[5, 3], &[1, 1]),
            "reaches coordinate 6, but axis 1 has 6",
        ),
        (matrix.embed(1, &[1; 6], &[1; 6]), "this has 7"),
        (Descriptor::dense(&[1; 7]), "this has 7"),
        (
            Descriptor::new(&[1, 2], &[1]),
            "1 strides were given for 2 axes",
        ),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_number_stays_static_only_if_all_that_it_comes_from_is() {
    let fixed = Descriptor::dense_static(&[4, 6]).unwrap();
    assert!(
        fixed
            .split(1, Extent::Static(3))
            .unwrap()
            .merge(0)
            .unwrap()
            .is_static()
    );
    assert_eq!(
        fixed.split(1, 3).unwrap().to_string(),
        "[#4, 2, 3]:[#6, 3, #1]"
    );
}

#[test]
fn a_padded_part_of_a_matrix_overlaps_neither_itself_nor_its_neighbour() {
    let matrix = Descriptor::dense(&[4, 6]).unwrap();
    let [left, right] = [0..3, 3..6].map(|range| matrix.slice(1, range).unwrap());
    let padded = left.pad(0, 1, 1).unwrap().pad(1, 2, 5).unwrap();
    assert_eq!(
        padded.to_string(),
        "[6, 10]:[6a, #1b] with a in 6..25 with b in 2..5"
    );
    assert_eq!((padded.span(), padded.overlaps_itself()), (21, false));
    assert!(!share_bytes((&padded, 4, 0), (&right, 4, 0)));
    assert!(LdsLayout::new(Format::F32, padded).is_err());
}

#[test]
fn an_image_becomes_the_matrix_of_a_padded_strided_and_dilated_convolution() -> Result<(), Error> {
    let ([n, h, w, c], [r, s], [ho, wo]) = ([2, 7, 6, 4], [3, 2], [4, 3]);
    let (padding, stride, dilation) = ([2, 1], [2, 2], [2, 3]);
    let matrix = Descriptor::dense(&[n, h, w, c])?
        .pad(1, padding[0], padding[0])?
        .pad(2, padding[1], padding[1])?
        .embed(2, &[wo, s], &[stride[1], dilation[1]])?
        .embed(1, &[ho, r], &[stride[0], dilation[0]])?
        .permute(&[0, 1, 3, 2, 4, 5])?
        .merge(0)?
        .merge(0)?
        .merge(1)?
        .merge(1)?;
    assert!(matrix.lengths().eq([n * ho * wo, r * s * c]));
    let element = |index: Vec<usize>| {
        let [y, x] = [0, 1].map(|axis| {
            (index[1 + axis] * stride[axis] + index[3 + axis] * dilation[axis])
                .wrapping_sub(padding[axis])
        });
        (y < h && x < w).then(|| ((index[0] * h + y) * w + x) * c + index[5])
    };
    let expected = indices(&[n, ho, wo, r, s, c]).into_iter().map(element);
    assert!(matrix.places().eq(expected));
    Ok(())
}
