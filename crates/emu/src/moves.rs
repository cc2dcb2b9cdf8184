//! The source of each lane's word in AMD's cross-lane moves, from AMD's manuals and pseudocode.
//! This module does not use the library's tables, so a mistake in those tables gives wrong values
//! here.

use wavetile::isa::LaneMove;

use crate::{Fault, hardware::WaveFn};

pub(crate) const MAX_LANES: usize = 64;

/// The source of one result in each lane. An entry is the operand's number times [`MAX_LANES`] plus
/// the source lane, or it is [`ZERO`].
pub(crate) type Sources = [u8; MAX_LANES];

pub(crate) const ZERO: u8 = 2 * MAX_LANES as u8;

/// The sources of each result of a move.
pub(crate) fn sources(how: LaneMove) -> Result<Vec<Sources>, Fault> {
    let of = |operand: usize, lane: usize| (operand * MAX_LANES + lane) as u8;
    let each = |source: &dyn Fn(usize) -> u8| std::array::from_fn(source);
    Ok(match how {
        LaneMove::Dpp { control, banks } => {
            let mut sources = [ZERO; MAX_LANES];
            for (lane, source) in sources.iter_mut().enumerate() {
                *source = match dpp(control as usize, lane)? {
                    _ if banks >> (lane / 4 % 4) & 1 == 0 => of(0, lane),
                    from => from.map_or(ZERO, |from| of(1, from)),
                };
            }
            vec![sources]
        }
        LaneMove::OtherRow { selectors } => vec![each(&|lane| {
            let selected = (selectors >> (lane % 16 * 4)) as usize % 16;
            of(0, ((lane / 16) ^ 1) * 16 + selected)
        })],
        LaneMove::Swap { distance } => {
            let mut results = [0, 1].map(|operand| each(&|lane| of(operand, lane)));
            let [first, second] = &mut results;
            for lower in (0..MAX_LANES).filter(|lane| (lane / distance).is_multiple_of(2)) {
                std::mem::swap(&mut first[lower + distance], &mut second[lower]);
            }
            results.into()
        }
        LaneMove::Swizzle { pattern } if pattern < 0x8000 => {
            let [and, or, xor] = [0, 5, 10].map(|shift| (pattern as usize >> shift) % 32);
            vec![each(&|lane| {
                of(0, lane / 32 * 32 + ((lane & and | or) ^ xor))
            })]
        }
        LaneMove::Swizzle { .. } => return Err(Fault::unsupported("this mode of `ds_swizzle`")),
        LaneMove::ReadLane { lane } => vec![[of(0, lane); MAX_LANES]],
    })
}

/// The lane that `lane` reads under a DPP `control`, if there is one.
fn dpp(control: usize, lane: usize) -> Result<Option<usize>, Fault> {
    let (row, place, count) = (lane / 16 * 16, lane % 16, control % 16);
    Ok(match control {
        0..=0xff => Some(lane / 4 * 4 + (control >> (lane % 4 * 2)) % 4),
        0x101..=0x10f => (place + count < 16).then(|| lane + count),
        0x111..=0x11f => (place >= count).then(|| lane - count),
        0x121..=0x12f => Some(row + (place + 16 - count) % 16),
        0x140 => Some(row + 15 - place),
        0x141 => Some(lane / 8 * 8 + 7 - lane % 8),
        0x142 => row.checked_sub(1),
        0x143 => (lane >= 32).then_some(31),
        0x160..=0x16f => Some(row + (place ^ count)),
        _ => return Err(Fault::unsupported(format!("the DPP control {control:#x}"))),
    })
}

/// The exchange within a transposing read of elements of `bits`. Its operands are the two words that
/// a lane read. The formulas are those of AMD's own emulator, rocjitsu.
pub(crate) fn transpose(bits: usize) -> WaveFn {
    let source = move |lane: usize, element: usize| match bits {
        16 => (lane / 16 * 16 + 4 * element + lane / 4 % 4, lane % 4),
        _ => (lane / 16 * 16 + 2 * element + lane / 8 % 2, lane % 8),
    };
    let per_word = 32 / bits;
    Box::new(move |read, results| {
        for (number, result) in results.iter_mut().enumerate() {
            for (lane, word) in result.iter_mut().enumerate() {
                let element = |i: usize| {
                    let (from, place) = source(lane, number * per_word + i);
                    let shifted = read[place / per_word][from] >> (place % per_word * bits);
                    (shifted % (1 << bits)) << (i * bits)
                };
                *word = (0..per_word).map(element).sum();
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use wavetile::Family;

    use super::*;

    /// The result of a move on `operands`, which hold the number of the lane that each word began in.
    fn run(how: LaneMove, operands: [[Option<usize>; MAX_LANES]; 2]) -> Vec<[Option<usize>; 64]> {
        let word = |source: u8| *operands.as_flattened().get(usize::from(source))?;
        Vec::from_iter(sources(how).unwrap().iter().map(|it| it.map(word)))
    }

    const OWN: [Option<usize>; MAX_LANES] = {
        let (mut lanes, mut lane) = ([None; MAX_LANES], 0);
        while lane < MAX_LANES {
            lanes[lane] = Some(lane);
            lane += 1;
        }
        lanes
    };

    #[test]
    fn by_amds_pseudocode_each_exchange_reads_the_lanes_partner() {
        for family in Family::ALL.into_iter().filter(|it| it.is_amd()) {
            for mask in 1..MAX_LANES {
                let Some(moves) = LaneMove::for_exchange(family, mask) else {
                    assert!(mask >= 32, "{family} has no exchange for {mask}");
                    continue;
                };
                let mut results = vec![[None; MAX_LANES]];
                let mut expected = vec![OWN.map(|lane| Some(lane? ^ mask))];
                for how in moves {
                    assert!(how.exists_in(family), "{family} lacks {how:?}");
                    let is_dpp = matches!(how, LaneMove::Dpp { .. });
                    results = run(how, [if is_dpp { results[0] } else { OWN }, OWN]);
                }
                if results.len() == 2 {
                    let (lower, upper) = (|lane| lane & !mask, |lane| lane | mask);
                    expected = vec![OWN.map(|it| it.map(lower)), OWN.map(|it| it.map(upper))];
                }
                assert_eq!(results, expected, "{family}, mask {mask}");
            }
        }
    }

    #[test]
    fn by_amds_pseudocode_each_move_towards_the_last_lane_doubles_its_span() {
        let moves = LaneMove::towards_last_lane(Family::Cdna3).unwrap();
        for (number, how) in moves.into_iter().enumerate() {
            let (found, distance) = (run(how, [OWN; 2])[0], 1 << number);
            for lane in (2 * distance - 1..MAX_LANES).step_by(2 * distance) {
                assert_eq!(found[lane], Some(lane - distance), "{how:?}");
            }
        }
    }
}
