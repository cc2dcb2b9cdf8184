//! A descriptor against a table of offsets that is transformed entry by entry.

use std::collections::{HashMap, HashSet};

use proptest::prelude::*;
use wavetile_layout::{Descriptor, Error, Extent};

use crate::{extent, indices, seeded};

#[derive(Clone)]
struct Table {
    lengths: Vec<usize>,
    offsets: HashMap<Vec<usize>, usize>,
}

impl Table {
    /// The table of `lengths` whose entry at each index is this one's at `old(index)`.
    fn reindexed(&self, lengths: Vec<usize>, old: impl Fn(&mut Vec<usize>)) -> Table {
        let entry = |index: Vec<usize>| {
            let mut source = index.clone();
            old(&mut source);
            (index, self.offsets[&source])
        };
        Table {
            offsets: indices(&lengths).into_iter().map(entry).collect(),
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

/// One transform of both, chosen by three numbers. The descriptor may refuse it.
fn transform(
    descriptor: &Descriptor,
    table: &Table,
    [kind, a, b]: [usize; 3],
) -> Result<(Descriptor, Table), Error> {
    let mut lengths = table.lengths.clone();
    let (rank, axis) = (lengths.len(), a % lengths.len());
    Ok(match kind % 5 {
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
    #![proptest_config(seeded(300))]

    #[test]
    fn a_descriptor_agrees_with_an_index_loop_after_any_chain_of_transforms(
        axes in axes(),
        chain in prop::collection::vec(prop::array::uniform3(0..1000_usize), 0..8),
    ) {
        let (mut descriptor, mut table) = build(&axes);
        for choice in chain {
            match transform(&descriptor, &table, choice) {
                Ok(next) => (descriptor, table) = next,
                // A permutation always exists; the others can lack an axis, a factor or room.
                Err(error) => prop_assert!(choice[0] % 5 != 1, "{error}"),
            }
        }
        prop_assert_eq!(descriptor.lengths().collect::<Vec<_>>(), table.lengths.clone());
        let in_order: Vec<_> = indices(&table.lengths).iter().map(|index| table.offsets[index]).collect();
        prop_assert_eq!(descriptor.offsets().collect::<Vec<_>>(), in_order.clone());
        for (index, &offset) in &table.offsets {
            prop_assert_eq!(descriptor.offset(index), Some(offset));
        }
        prop_assert_eq!(descriptor.span(), in_order.iter().max().unwrap() + 1);
        let distinct = in_order.iter().collect::<HashSet<_>>().len();
        prop_assert_eq!(descriptor.overlaps_itself(), distinct < in_order.len());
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
