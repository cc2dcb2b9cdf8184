//! Divides the workspace among the repacked operands and the split-K parts.

use wavetile::{Descriptor, Error, Format, Operand, TensorView, WIDEST_ACCESS};

use super::{Problem, Tuning};

/// Every row in the workspace is padded to a multiple of this many bytes, which is one cache line.
const LINE: usize = 128;

/// A tensor in the workspace: its format, and its lengths with the contiguous axis last.
struct Piece(Format, Vec<usize>);

impl Piece {
    /// The row stride, in elements.
    fn pitch(&self) -> usize {
        let Piece(format, lengths) = self;
        lengths[lengths.len() - 1].next_multiple_of(LINE / format.bytes())
    }

    fn bytes(&self) -> usize {
        let Piece(format, lengths) = self;
        let lines = lengths[..lengths.len() - 1].iter();
        lines.fold(self.pitch() * format.bytes(), |bytes, &it| {
            bytes.saturating_mul(it)
        })
    }
}

/// The tensors that a tuning needs: A, the transpose of B, and the parts.
fn pieces(problem: &Problem, tuning: &Tuning) -> [Option<Piece>; 3] {
    let [a, b] = Operand::BOTH.map(|operand| {
        tuning.repacks[operand.index()].then(|| {
            let mut lengths = Vec::from_iter(
                problem.pipeline.operands()[operand.index()]
                    .descriptor()
                    .lengths(),
            );
            let rank = lengths.len();
            if operand == Operand::A {
                // A gathered A has as many rows as the result.
                lengths[rank - 2] = problem.matrix()[0];
            }
            lengths.swap(rank - 2 + operand.k_axis().index(), rank - 1);
            Piece(problem.instruction.formats[operand.index()], lengths)
        })
    });
    let parts = tuning.schedule.parts;
    [
        a,
        b,
        (parts > 1).then(|| Piece(Format::F32, [&[parts], &problem.lengths[..]].concat())),
    ]
}

/// The bytes that `tuning` needs.
pub(super) fn needed(problem: &Problem, tuning: &Tuning) -> usize {
    let pieces = pieces(problem, tuning);
    pieces
        .iter()
        .flatten()
        .map(Piece::bytes)
        .fold(0, usize::saturating_add)
}

/// The size of `workspace` in bytes. It must be one aligned, contiguous range of memory.
pub(crate) fn held(workspace: &TensorView) -> Result<usize, Error> {
    let (descriptor, size) = (workspace.descriptor(), workspace.format().bytes());
    let dense = Descriptor::dense(&Vec::from_iter(descriptor.lengths()))?;
    let is_dense = (0..dense.rank())
        .all(|axis| dense.length(axis) <= 1 || descriptor.stride(axis) == dense.stride(axis));
    if !is_dense || descriptor.is_padded() {
        return Err(Error::Workspace {
            reason: format!("{workspace} has gaps or repeats; lend a dense tensor"),
        });
    }
    let first =
        Descriptor::dense(&[descriptor.elements().min(1)])?.offset_by(descriptor.start())?;
    if !workspace.with_descriptor(first)?.is_aligned(WIDEST_ACCESS) {
        return Err(Error::Workspace {
            reason: format!("{workspace} must start at a multiple of {WIDEST_ACCESS} bytes"),
        });
    }
    Ok(descriptor.elements() * size / workspace.format().per_byte())
}

/// The byte of its buffer at which `workspace` starts.
pub(crate) fn start(workspace: &TensorView) -> usize {
    workspace.format().bytes_for(workspace.descriptor().start())
}

/// The tensors of `tuning` in `workspace`: the repacked A and B, and the parts.
pub(super) fn divide(
    workspace: Option<&TensorView>,
    problem: &Problem,
    tuning: &Tuning,
) -> Result<[Option<TensorView>; 3], Error> {
    let (needed, held) = (needed(problem, tuning), workspace.map_or(Ok(0), held)?);
    let workspace = workspace.filter(|_| needed <= held);
    let mut start = workspace.map_or(0, start);
    let mut place = |piece: Piece| {
        let workspace = workspace.ok_or_else(|| Error::Workspace {
            reason: format!("the tuning {tuning} needs {needed} bytes, but {held} were lent; pass more to `with_workspace`"),
        })?;
        let (Piece(format, lengths), last) = (&piece, piece.1.len() - 1);
        let padded = Descriptor::dense(&[&lengths[..last], &[piece.pitch()]].concat())?;
        let descriptor = padded
            .slice(last, 0..lengths[last])?
            .offset_by(start / format.bytes())?;
        start += piece.bytes();
        workspace.reinterpreted(*format, descriptor)
    };
    let [a, b, parts] = pieces(problem, tuning).map(|piece| piece.map(&mut place).transpose());
    Ok([
        a?,
        b?.as_ref().map(TensorView::transpose).transpose()?,
        parts?,
    ])
}
