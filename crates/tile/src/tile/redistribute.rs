//! Moves a tile's elements among registers, lanes and waves: redistribute, slice and join.

use cubecl::prelude::*;
use pliron::value::Value;
use wavetile_layout::{distribution::Exchange, lds::Passes};

use super::{
    contents::{Contents, History, Tile, TileExpand},
    place::Place,
    window::WindowExpand,
};
use crate::{
    Axis, Digit, Distribution, Error, Lds, LdsExpand, LdsLayout, OriginExpand,
    algebra::{
        arch::{self, agreement, build::refuse},
        emit::{
            emitter::{Condition, Emitter},
            exchange_lanes,
            index::Index,
            words::{self, Byte},
        },
        memory::{arena, edge::Edge},
    },
};

#[cube]
impl Tile {
    /// The same elements and edges, in another `distribution` of the same shape.
    ///
    /// The call takes the cheapest [route](Distribution::route_to). All lanes of a wave must reach
    /// it if the route uses shuffles, and the whole workgroup if the route uses LDS. A route
    /// through LDS uses the kernel's scratch region in a solved layout, and places its own
    /// barriers.
    pub fn redistribute(&self, #[comptime] distribution: Distribution) -> Tile {
        intrinsic!(|scope| self.redistributed(scope, distribution, None))
    }

    /// Like [`redistribute`](Self::redistribute), but a route through LDS uses `lds`, in several
    /// passes if the tile does not fit. The call puts a barrier before its first use of `lds` and
    /// after its last, so you can pass the LDS that your main loop used. If `lds` is empty, the
    /// call uses the scratch region.
    pub fn redistribute_in(&self, #[comptime] distribution: Distribution, lds: &Lds) -> Tile {
        intrinsic!(|scope| self.redistributed(scope, distribution, Some(lds)))
    }

    /// The `length` rows or columns from `start` on, in the distribution [`Distribution::sliced`].
    ///
    /// It costs nothing if every lane keeps an equal part of its registers. Otherwise elements
    /// move as in [`redistribute`](Self::redistribute).
    pub fn slice(
        &self,
        #[comptime] axis: Axis,
        #[comptime] start: usize,
        #[comptime] length: usize,
    ) -> Tile {
        intrinsic!(|scope| {
            let tile = self.read(scope);
            let history = match self.history {
                History::Amax { .. } => History::Reduced,
                other => other,
            };
            let sliced = tile.sliced(scope, axis, start, length);
            or_refuse(scope, sliced, tile).known_as(history)
        })
    }

    /// Concatenates this tile and `other` along `axis`. They must have the same format, and the
    /// same length along the other axis. Joining two tiles of the same distribution costs nothing.
    ///
    /// A tile's edges cannot describe a gap in its middle. It is therefore an error if this tile's
    /// edges may exclude its last row or column, or if those of `other` may exclude its first. Call
    /// [`unmasked`](Self::unmasked) on such tiles first.
    pub fn join(&self, other: &Tile, #[comptime] axis: Axis) -> Tile {
        intrinsic!(|scope| {
            let tile = self.read(scope);
            let joined = tile.joined(scope, &other.read(scope), axis);
            let are_codes = [self, other].iter().any(|it| it.history == History::Codes);
            let history = if are_codes {
                History::Codes
            } else {
                History::Unknown
            };
            or_refuse(scope, joined, tile).known_as(history)
        })
    }
}

fn or_refuse(scope: &Scope, result: Result<Contents, Error>, otherwise: Contents) -> TileExpand {
    let contents = result.inspect_err(|error| refuse(scope, error));
    contents.unwrap_or(otherwise).tile(scope)
}

impl TileExpand {
    fn redistributed(&self, scope: &Scope, to: Distribution, lds: Option<&LdsExpand>) -> Self {
        agreement::check_workgroup(scope, to.workgroup());
        let tile = self.read(scope);
        let moved =
            (self.distribution.route_to(&to)).and_then(|_| tile.part(scope, to, [0, 0], lds));
        or_refuse(scope, moved, tile).known_as(self.history)
    }
}

impl Contents {
    /// The same tile in the distribution `to`, if `to` differs only in the order of each lane's
    /// registers.
    pub fn renamed(&self, scope: &Scope, to: Distribution) -> Option<Self> {
        if self.distribution == to {
            return Some(self.clone());
        }
        (self.distribution.shape() == to.shape()).then_some(())?;
        Exchange::renaming(&self.distribution, &to, [0, 0])?;
        self.part(scope, to, [0, 0], None).ok()
    }

    fn sliced(
        &self,
        scope: &Scope,
        axis: Axis,
        start: usize,
        length: usize,
    ) -> Result<Self, Error> {
        let whole = self.distribution.shape()[axis.index()];
        if length == 0 || start.saturating_add(length) > whole {
            return Err(Error::Layout {
                reason: format!(
                    "a slice of {length} {axis} from {start} on is empty or does not fit a tile of \
                     {whole} {axis}; the last argument of `slice` is a length, not an end"
                ),
            });
        }
        self.part(
            scope,
            self.distribution.sliced(axis, length)?,
            along(axis, start),
            None,
        )
    }

    fn joined(&self, scope: &Scope, other: &Self, axis: Axis) -> Result<Self, Error> {
        let (own, across) = (axis.index(), axis.other().index());
        let [first, second] = [self, other].map(|tile| tile.distribution.shape());
        let refuse = |reason| Err(Error::Layout { reason });
        if self.format != other.format || first[across] != second[across] {
            return refuse(format!(
                "`join` along the {axis} needs tiles of one format with equally many {}, but got \
                 {} {first:?} and {} {second:?}",
                axis.other(),
                self.format,
                other.format
            ));
        }
        let ends_early = |edge: Edge| edge.end.known().is_none_or(|end| end < first[own]);
        if self.edges[own].is_some_and(ends_early) || other.edges[own].is_some_and(Edge::has_start)
        {
            return refuse(format!(
                "`join` got tiles that may have {axis} outside their tensor where they meet, and \
                 reductions could not skip those; call `unmasked` on both tiles first, and \
                 `Window::mask` on the result if you reduce it"
            ));
        }

        let length = num_integer::gcd(first[own], second[own]);
        let piece = self.distribution.sliced(axis, length)?;
        let in_pieces = |total: usize| piece.repeated(Digit::along(axis, total / length, length));
        let (distribution, mut bytes) = (in_pieces(first[own] + second[own])?, Vec::new());
        for (tile, shape) in [(self, first), (other, second)] {
            let pieces = tile.part(scope, in_pieces(shape[own])?, [0, 0], None)?;
            bytes.extend(pieces.bytes(0..pieces.distribution.registers()));
        }

        let (emitter, mut edges) = (Emitter::new(scope), [None; 2]);
        edges[across] = Edge::intersection(&emitter, self.edges[across], other.edges[across]);
        edges[own] = self.edges[own].or(other.edges[own]).map(|_| Edge {
            first: self.edges[own].map_or(0.into(), |it| emitter.min(it.first, first[own].into())),
            end: other.edges[own]
                .map_or(second[own].into(), |it| {
                    emitter.min(it.end, second[own].into())
                })
                .plus(first[own]),
        });
        let mut places = [0, 1].map(|axis| self.places[axis].folded(other.places[axis]));
        places[own] = match self.places[own].either(other.places[own]) {
            Place::At(..) => Place::Nowhere,
            place => place,
        };
        Ok(Contents {
            edges,
            places,
            ..Contents::new(scope, distribution, self.format, self.packed(scope, &bytes))
        })
    }

    /// The elements that `to` covers from `corner` on.
    fn part(
        &self,
        scope: &Scope,
        to: Distribution,
        corner: [usize; 2],
        lds: Option<&LdsExpand>,
    ) -> Result<Self, Error> {
        let emitter = Emitter::new(scope);
        let mut placed = match Exchange::new(&self.distribution, &to, corner) {
            Some(exchange) => self.exchanged(&emitter, &exchange),
            None => self.through_lds(scope, to, corner, lds)?,
        };
        placed.sort_by_key(|element| element.0);
        placed.dedup_by_key(|element| element.0);
        let bytes: Vec<_> = placed.into_iter().flat_map(|element| element.1).collect();
        let edges = [0, 1].map(|axis| {
            let edge = self.edges[axis]?;
            Some(edge.map(|bound| emitter.saturating_sub(bound, corner[axis].into())))
        });
        Ok(Contents {
            edges,
            places: [0, 1].map(|axis| self.places[axis].moved(corner[axis])),
            ..Contents::new(scope, to, self.format, self.packed(scope, &bytes))
        })
    }

    /// The bytes of the elements in some `registers`.
    fn bytes(&self, registers: impl IntoIterator<Item = usize>) -> Vec<Byte> {
        let elements = registers.into_iter();
        elements
            .flat_map(|it| self.element(&self.words, it))
            .collect()
    }

    /// The bytes of element `number` of some `words` in this tile's format.
    fn element(&self, words: &[Value], number: usize) -> Vec<Byte> {
        words::element(self.format, words, number)
    }

    /// The words of elements in this tile's format.
    fn packed(&self, scope: &Scope, bytes: &[Byte]) -> Vec<Value> {
        words::pack_elements(scope, self.format, bytes)
    }

    /// Each new register, with the bytes of its element. If a register appears twice, its first
    /// entry is used.
    fn exchanged(&self, emitter: &Emitter<'_>, exchange: &Exchange) -> Vec<(usize, Vec<Byte>)> {
        let Exchange {
            together,
            choices,
            rounds,
            ..
        } = exchange;
        let (scope, threads) = (emitter.scope, self.distribution.workgroup().threads());
        let bit_of = |bit: usize| emitter.and(emitter.thread(threads), 1 << bit);
        let is_set = |bit| emitter.less(0.into(), bit_of(bit));

        // One packet of words for each combination of the choices.
        let mut packets: Vec<_> = (0..1 << choices.len())
            .map(|chosen| {
                let distance = sum_of(chosen, choices.iter().map(|it| it.distance));
                self.packed(
                    scope,
                    &self.bytes(together.iter().map(|it| it[0] + distance)),
                )
            })
            .collect();
        for (number, choice) in choices.iter().enumerate() {
            if let Some(bit) = choice.thread_bit {
                packets = swapped(emitter, &packets, number, is_set(bit));
            }
        }

        let lane_bits = exchange.lane_bits.iter().zip(0..);
        let lane = lane_bits.fold(Index::from(0), |lane, (&source, bit)| {
            let moved = |source| emitter.shift(bit_of(source), bit - source as isize);
            emitter.add(lane, source.map_or(0.into(), moved))
        });
        let receive = |round: usize| {
            let is_second = |it: Option<usize>| it.map_or(0, |number| round >> number & 1);
            let chosen = choices.iter().zip(0..);
            let sent = &packets[chosen
                .map(|(it, bit)| is_second(it.round) << bit)
                .sum::<usize>()];
            let flipped = sum_of(round, rounds.iter().map(|it| it.flipped));
            let mask = exchange.first_lane ^ flipped;
            let shuffle = |&word: &Value| match () {
                _ if exchange.keeps_lanes(flipped) => word,
                _ if exchange.is_xor() => {
                    exchange_lanes::expand(scope, word.into(), mask).value(scope)
                }
                _ => {
                    let source = emitter.as_word(emitter.xor(lane, mask.into()));
                    plane_shuffle::expand::<u32>(scope, word.into(), source.into()).value(scope)
                }
            };
            sent.iter().map(shuffle).collect()
        };
        let mut received: Vec<Vec<Value>> = (0..1 << rounds.len()).map(receive).collect();
        for (number, round) in rounds.iter().enumerate() {
            if let Some(bit) = round.thread_bit {
                received = swapped(emitter, &received, number, is_set(bit));
            }
        }

        let elements = received.iter().enumerate().flat_map(|(round, words)| {
            let distance = sum_of(round, rounds.iter().map(|it| it.distance));
            let places = together.iter().enumerate();
            places.map(move |(place, it)| (it[1] + distance, self.element(words, place)))
        });
        elements.collect()
    }

    /// Like [`exchanged`](Self::exchanged), through `lent` LDS or else the scratch region.
    fn through_lds(
        &self,
        scope: &Scope,
        to: Distribution,
        corner: [usize; 2],
        lent: Option<&LdsExpand>,
    ) -> Result<Vec<(usize, Vec<Byte>)>, Error> {
        let (from, format) = (self.distribution, self.format);
        let target = arch::target(scope).expect("a tile is made only for a device");
        let lent = lent.filter(|lds| lds.bytes > 0);
        let room = lent.map_or_else(|| arena::room_for_scratch(scope), |lds| lds.bytes);
        let passes = match from.shape() == to.shape() {
            true => Passes::new(&target, format, [from, to], room)?,
            // LDS holds only the slice, so the writer's window extends past the edges of the LDS
            // view.
            false => Passes {
                parts: [from, to],
                layout: LdsLayout::solve(&target, format, &to, &to)?,
                registers: vec![[from, to].map(|it| (0..it.registers()).collect())],
            },
        };
        let origin = OriginExpand::new(scope, corner.map(|it| it.wrapping_neg().into()).into());
        let mut elements = Vec::new();
        for [written, read] in passes.registers {
            let view = match lent {
                Some(lds) => {
                    sync_cube::expand(scope);
                    lds.__expand_view_method(scope, passes.layout)
                }
                None => {
                    let bytes = passes.layout.bytes();
                    let memory = arena::scratch(scope, bytes);
                    LdsExpand { memory, bytes }.__expand_view_method(scope, passes.layout)
                }
            };
            let words = self.packed(scope, &self.bytes(written));
            let part = Contents::new(scope, passes.parts[0], format, words).tile(scope);
            WindowExpand::new(scope, &view, passes.parts[0], &origin)
                .__expand_store_method(scope, &part);
            sync_cube::expand(scope);
            let reader = view.__expand_first_window_method(scope, passes.parts[1]);
            let words = reader.__expand_load_method(scope).read(scope).words;
            let places = read.into_iter().enumerate();
            elements
                .extend(places.map(|(place, register)| (register, self.element(&words, place))));
        }
        if lent.is_some() {
            sync_cube::expand(scope);
        }
        Ok(elements)
    }
}

/// The corner that lies `start` along `axis`.
fn along(axis: Axis, start: usize) -> [usize; 2] {
    Axis::BOTH.map(|it| if it == axis { start } else { 0 })
}

/// The sum of those `terms` whose bits are set in `bits`.
fn sum_of(bits: usize, terms: impl Iterator<Item = usize>) -> usize {
    terms
        .zip(0..)
        .map(|(term, bit)| term * (bits >> bit & 1))
        .sum()
}

/// Where `condition` holds, packets whose numbers differ in `bit` trade places.
fn swapped(
    emitter: &Emitter<'_>,
    packets: &[Vec<Value>],
    bit: usize,
    condition: Condition,
) -> Vec<Vec<Value>> {
    let packet = |number: usize| {
        let pairs = packets[number ^ 1 << bit].iter().zip(&packets[number]);
        let words = pairs.map(|(&other, &own)| emitter.select(condition, other, own));
        words.collect()
    };
    (0..packets.len()).map(packet).collect()
}
