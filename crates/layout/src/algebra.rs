//! Layouts as functions between tuples of numbers, which compose and invert.
//!
//! Each input is read as mixed-radix digits, least significant first. A digit's value, times its
//! step, is added to one output. A digit with its step is a *mode*, as in CuTe.
//!
//! Take four lanes that hold a 4 x 4 tile, each lane one column. That distribution maps (register,
//! lane) to (row, column). A row-major tile in memory maps (row, column) to an offset:
//!
//! ```text
//! distribution   register: 4 by 1 to row       lane:   4 by 1 to column
//! memory         row:      4 by 4 to offset    column: 4 by 1 to offset
//! composed       register: 4 by 4 to offset    lane:   4 by 1 to offset
//! ```
//!
//! So lane 1 finds its register 2 at offset 2 * 4 + 1. The inverse of the composed layout reads an
//! offset as two digits, `4 by 1 to lane` and `4 by 4 to register`, and so gives the lane and the
//! register that hold that offset.

use std::{array, fmt};

use crate::Error;

/// One digit of an input of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mode {
    /// How many values it takes.
    pub size: usize,
    /// The output that the digit adds to, or `None` if the digit changes no output.
    pub output: Option<usize>,
    /// How much the output grows when the digit grows by 1.
    pub step: usize,
}

impl Mode {
    /// `size` values that lie `step` apart in `output`.
    pub const fn new(size: usize, step: usize, output: usize) -> Self {
        Mode {
            size,
            output: Some(output),
            step,
        }
    }

    /// `size` values that all give the same outputs.
    pub const fn copies(size: usize) -> Self {
        Mode {
            size,
            output: None,
            step: 0,
        }
    }
}

/// A function from `I` numbers to `O` numbers, given by the [modes](Mode) of each input. Sizes need
/// not be powers of two. Two layouts are equal if they are the same function.
///
/// ```
/// use wavetile_layout::{Layout, Mode};
///
/// // (register, lane) to (row, column), and (row, column) to a row-major offset.
/// let held = Layout::<2, 2>::new([vec![Mode::new(4, 1, 0)], vec![Mode::new(4, 1, 1)]])?;
/// let memory = Layout::<2, 1>::new([vec![Mode::new(4, 4, 0)], vec![Mode::new(4, 1, 0)]])?;
/// let offsets = held.then(&memory)?;
/// assert_eq!(offsets.apply([2, 1]), Some([9]));
/// assert_eq!(offsets.inverse()?.apply([9]), Some([2, 1]));
/// # Ok::<(), wavetile_layout::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Layout<const I: usize, const O: usize> {
    inputs: [Vec<Mode>; I],
}

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Layout { reason })
}

impl<const I: usize, const O: usize> Layout<I, O> {
    /// From the modes of each input, least significant first.
    pub fn new(inputs: [Vec<Mode>; I]) -> Result<Self, Error> {
        let mut reach = 1_usize;
        for modes in &inputs {
            let mut length = 1_usize;
            for mode in modes {
                if mode.size == 0 || mode.output.is_some_and(|output| output >= O) {
                    return refuse(format!(
                        "a mode needs a size of 1 or more and an output below {O}, but one is {mode:?}"
                    ));
                }
                length = length.saturating_mul(mode.size);
                reach = reach.saturating_add(mode.step.saturating_mul(mode.size));
            }
            if length == usize::MAX || reach == usize::MAX {
                return refuse(format!("the modes {modes:?} count or reach too far"));
            }
        }
        Ok(Layout {
            inputs: inputs.map(simplified),
        })
    }

    /// The modes of one input in their simplest form, least significant first.
    ///
    /// # Panics
    ///
    /// If `input` is not below `I`.
    pub fn modes(&self, input: usize) -> &[Mode] {
        &self.inputs[input]
    }

    /// Like [`modes`](Self::modes), but pairs each mode with its place value in the input.
    pub(crate) fn placed_modes(&self, input: usize) -> impl Iterator<Item = (Mode, usize)> + '_ {
        self.inputs[input].iter().scan(1, |length, &mode| {
            *length *= mode.size;
            Some((mode, *length / mode.size))
        })
    }

    /// How many values each input takes.
    pub fn lengths(&self) -> [usize; I] {
        array::from_fn(|input| self.inputs[input].iter().map(|mode| mode.size).product())
    }

    /// The outputs for `numbers`, or `None` if a number is not below its input's
    /// [length](Self::lengths).
    pub fn apply(&self, numbers: [usize; I]) -> Option<[usize; O]> {
        let mut outputs = [0; O];
        for (modes, mut number) in self.inputs.iter().zip(numbers) {
            for mode in modes {
                if let Some(output) = mode.output {
                    outputs[output] += number % mode.size * mode.step;
                }
                number /= mode.size;
            }
            (number == 0).then_some(())?;
        }
        Some(outputs)
    }

    /// The composition: this layout, and then `next` on its outputs.
    ///
    /// It is an error if an output exceeds the length of `next`, or if the result is not a sum of
    /// modes. That happens where a mode of 3 values meets one of 2, for example, or where two modes
    /// add up and carry into the next digit of `next`.
    pub fn then<const P: usize>(&self, next: &Layout<O, P>) -> Result<Layout<I, P>, Error> {
        // The greatest value that each digit of `next` is given.
        let mut reached = next.inputs.each_ref().map(|modes| vec![0; modes.len()]);
        let mut inputs = array::from_fn(|_| Vec::new());
        for (modes, composed) in self.inputs.iter().zip(&mut inputs) {
            for &mode in modes {
                let pieces = match mode.output {
                    Some(output) => cut(mode, next.placed_modes(output), &mut reached[output]),
                    None => Some(vec![mode]),
                };
                match pieces {
                    Some(pieces) => Vec::extend(composed, pieces),
                    None => {
                        return refuse(format!(
                            "{self} cannot be composed with {next}, because `{mode}` does not fit \
                             evenly into the modes of the second"
                        ));
                    }
                }
            }
        }
        Layout::new(inputs)
    }

    /// The layout that maps the outputs back to the inputs. If several inputs have the same
    /// outputs, the inverse gives the first. Its result is meaningless for an output that no input
    /// reaches, such as the padding after a row.
    ///
    /// It is an error if the modes of an output overlap, or if a step does not divide the next
    /// larger one.
    pub fn inverse(&self) -> Result<Layout<O, I>, Error> {
        let mut inputs = array::from_fn(|_| Vec::new());
        for (output, inverse) in inputs.iter_mut().enumerate() {
            let all = (0..I).flat_map(|input| self.placed_modes(input).map(move |it| (it, input)));
            let mut own: Vec<_> = all.filter(|it| it.0.0.output == Some(output)).collect();
            own.sort_by_key(|it| it.0.0.step);
            Vec::extend(inverse, own.first().map(|it| Mode::copies(it.0.0.step)));
            for (number, &((mode, distance), input)) in own.iter().enumerate() {
                let end = mode.step * mode.size;
                let next = own.get(number + 1).map_or(end, |it| it.0.0.step);
                if next < end || !next.is_multiple_of(mode.step) {
                    return refuse(format!(
                        "{self} has no inverse, because the step {next} does not continue `{mode}`"
                    ));
                }
                inverse.push(Mode::new(next / mode.step, distance, input));
            }
        }
        Layout::new(inputs)
    }
}

impl<const N: usize> Layout<N, N> {
    /// The identity layout for inputs of these `lengths`.
    pub fn identity(lengths: [usize; N]) -> Result<Self, Error> {
        Self::new(array::from_fn(|it| vec![Mode::new(lengths[it], 1, it)]))
    }
}

/// Splits `mode` at the boundaries of the next layout's `digits`, and maps each piece as its digit
/// is mapped.
fn cut(
    mode: Mode,
    digits: impl Iterator<Item = (Mode, usize)>,
    reached: &mut [usize],
) -> Option<Vec<Mode>> {
    let (mut size, mut step, mut pieces) = (mode.size, mode.step, Vec::new());
    for ((digit, start), reached) in digits.zip(reached) {
        let end = start * digit.size;
        if size == 1 || step >= end {
            continue;
        }
        let count = if (size - 1) * step < end {
            size
        } else {
            end / step
        };
        *reached += (count - 1) * (step / start);
        let is_even = step.is_multiple_of(start)
            && size.is_multiple_of(count)
            && (count == size || end.is_multiple_of(step));
        (is_even && *reached < digit.size).then_some(())?;
        pieces.push(Mode {
            size: count,
            output: digit.output,
            step: step / start * digit.step,
        });
        (size, step) = (size / count, step * count);
    }
    (size == 1).then_some(pieces)
}

/// The same function, with modes of size 1 dropped and contiguous neighbouring modes merged.
fn simplified(modes: Vec<Mode>) -> Vec<Mode> {
    let mut simple: Vec<Mode> = Vec::with_capacity(modes.len());
    for mode in modes.into_iter().filter(|mode| mode.size > 1) {
        let mode = match mode.output.is_none() || mode.step == 0 {
            true => Mode::copies(mode.size),
            false => mode,
        };
        match simple.last_mut() {
            Some(lower) if (lower.output, lower.step * lower.size) == (mode.output, mode.step) => {
                lower.size *= mode.size;
            }
            _ => simple.push(mode),
        }
    }
    simple
}

/// Such as `4 by 8 to 1`, or `copies 2`.
impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.output {
            Some(output) => write!(f, "{} by {} to {output}", self.size, self.step),
            None => write!(f, "copies {}", self.size),
        }
    }
}

/// The modes of each input, in brackets.
impl<const I: usize, const O: usize> fmt::Display for Layout<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |modes: &Vec<Mode>| Vec::from_iter(modes.iter().map(Mode::to_string)).join(", ");
        write!(f, "[{}]", self.inputs.each_ref().map(list).join("] ["))
    }
}

impl<const I: usize, const O: usize> fmt::Debug for Layout<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
