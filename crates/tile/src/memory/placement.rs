//! Where the running thread's registers lie in a tile, and which of them are inside the tensor.

use super::edge::{Cover, Edges, covers};
use crate::{
    Axis, Digit, Distribution,
    algebra::emit::{
        emitter::{Condition, Emitter},
        index::Index,
    },
};

/// The running thread's position in a distribution.
#[derive(Clone)]
pub(in crate::algebra) struct Placement {
    pub distribution: Distribution,
    /// The row and column of register 0.
    corner: [Index; 2],
    /// Each digit of the thread's number, with its place value.
    pub digits: Vec<(Digit, usize)>,
    pub thread: Index,
}

impl Placement {
    pub fn new(emitter: &Emitter<'_>, distribution: Distribution) -> Self {
        let thread = emitter.thread(distribution.workgroup().threads());
        Self::of_thread(emitter, distribution, thread)
    }

    /// The position of another `thread`.
    pub fn of_thread(emitter: &Emitter<'_>, distribution: Distribution, thread: Index) -> Self {
        let mut threads = 1;
        let digits = distribution
            .lane_digits()
            .into_iter()
            .chain(distribution.wave_digits());
        let digits = digits.map(|digit| {
            threads *= digit.size;
            (digit, threads / digit.size)
        });
        let digits = digits.collect();
        let mut this = Placement {
            distribution,
            corner: [0.into(); 2],
            digits,
            thread,
        };
        this.corner = Axis::BOTH.map(|axis| this.sum(emitter, Some(axis)));
        this
    }

    /// The thread's value of one of [`Placement::digits`].
    pub fn value(&self, emitter: &Emitter<'_>, (digit, distance): (Digit, usize)) -> Index {
        emitter.rem(emitter.div(self.thread, distance), digit.size)
    }

    fn sum(&self, emitter: &Emitter<'_>, axis: Option<Axis>) -> Index {
        let mut digits = self.digits.clone();
        // A wave digit that continues a lane digit merges with it into one field of the thread's
        // number.
        digits.dedup_by(|(next, _), (digit, _)| {
            let continues = next.axis == digit.axis && next.step == digit.step * digit.size;
            if continues {
                digit.size *= next.size;
            }
            continues
        });
        digits.retain(|digit| digit.0.axis == axis);
        digits.into_iter().fold(0.into(), |sum, digit| {
            let step = digit.0.step.max(1).into();
            emitter.add(sum, emitter.mul(self.value(emitter, digit), step))
        })
    }

    /// Whether this thread is the first of those that hold its elements.
    pub fn stores(&self, emitter: &Emitter<'_>) -> Condition {
        emitter.less(self.sum(emitter, None), 1.into())
    }

    pub fn position(&self, register: usize) -> [Index; 2] {
        let within = self.distribution.position(0, 0, register);
        [0, 1].map(|axis| self.corner[axis].plus(within[axis]))
    }

    /// Whether the element in `register` is inside the tensor.
    pub fn inside(&self, emitter: &Emitter<'_>, edges: &Edges, register: usize) -> Condition {
        self.covers(emitter, edges, Cover::All, [register; 2])
    }

    /// Whether all or any of the elements from one register to another are inside the tensor.
    pub fn covers(
        &self,
        emitter: &Emitter<'_>,
        edges: &Edges,
        cover: Cover,
        registers: [usize; 2],
    ) -> Condition {
        let positions = registers.map(|register| self.position(register));
        let [rows, columns] =
            [0, 1].map(|axis| covers(emitter, edges[axis], cover, positions.map(|it| it[axis])));
        emitter.both(rows, columns)
    }
}
