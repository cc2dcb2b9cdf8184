//! The quantisation that a plan bound a view for.

use super::Scheme;

/// The quantisation that a view was bound for. It is part of the view's JIT key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Planned {
    pub scheme: Scheme,
    /// The plan's tile, which holds whole blocks.
    pub tile: [usize; 2],
    pub part: Part,
}

/// One of the two tensors that a quantisation writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Codes,
    Scales,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Part::Codes => "codes",
            Part::Scales => "scales",
        }
    }
}

impl Planned {
    pub fn transposed(self) -> Self {
        Planned {
            scheme: self.scheme.transposed(),
            tile: [self.tile[1], self.tile[0]],
            ..self
        }
    }
}
