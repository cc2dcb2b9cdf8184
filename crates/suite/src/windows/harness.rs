//! Runs a user's kernel from one matrix to another, and checks its result or its error.

use anyhow::{Result, bail, ensure};
use cubecl::{client::Client, server::Handle};
use wavetile::{Distribution, Error, Format, GridArg, Overflow, Plan, TensorView, ViewArg};

use crate::reference;

/// Checks that `result` is an error that says `cause`.
pub(crate) fn refused<T, E: ToString>(result: Result<T, E>, cause: &str) -> Result<()> {
    let Err(error) = result else {
        bail!("it succeeded, but should have said `{cause}`");
    };
    let message = error.to_string();
    ensure!(
        message.contains(cause),
        "it should have said `{cause}`, but said: {message}"
    );
    Ok(())
}

/// Checks that a launch and the read of its `output` both fail for `cause`, and give that cause
/// once. The launch's error is a single line.
pub(crate) fn launch_refused(
    client: &Client,
    launched: Result<(), Error>,
    output: Handle,
    cause: &str,
) -> Result<()> {
    refused(launched.clone(), cause)?;
    let read = client.read_one(output).map(drop);
    let messages = [
        launched.err().map(|error| error.to_string()),
        read.err().map(|error| error.to_string()),
    ];
    let [Some(launch), Some(read)] = messages else {
        bail!("the output of a refused launch could be read");
    };
    ensure!(launch.lines().count() == 1, "not one line: {launch}");
    for message in [launch, read] {
        ensure!(
            message.matches(cause).count() == 1,
            "not said once: {message}"
        );
    }
    Ok(())
}

/// Checks that the values are equal, or both NaN.
pub(crate) fn expect(found: &[f32], expected: &[f32]) -> Result<()> {
    let (count, needed) = (found.len(), expected.len());
    ensure!(count == needed, "{count} values, not {needed}");
    for (at, (a, b)) in found.iter().zip(expected).enumerate() {
        ensure!(
            a == b || a.is_nan() && b.is_nan(),
            "value {at} is {a}, not {b}"
        );
    }
    Ok(())
}

/// A dense matrix of `values`, rounded to `format`.
pub(crate) fn matrix(
    client: &Client,
    format: Format,
    lengths: &[usize],
    values: &[f32],
) -> Result<(Handle, TensorView)> {
    let elements = reference::encode(values, format, Overflow::Saturate);
    let handle = client.create_from_slice(&reference::packed(&elements, format));
    let view = TensorView::dense(&handle, format, lengths)?;
    Ok((handle, view))
}

/// The numbers from 1 on, so that none looks like a masked element.
pub(crate) fn counting(count: usize) -> Vec<f32> {
    (1..=count).map(|n| n as f32).collect()
}

/// A dense f32 tensor that holds [`counting`].
pub(crate) fn counted(client: &Client, lengths: &[usize]) -> Result<TensorView> {
    let values = counting(lengths.iter().product());
    Ok(TensorView::from_slice(client, &values, lengths)?)
}

/// A dense f32 tensor that holds [`UNWRITTEN`].
pub(crate) fn unwritten(client: &Client, lengths: &[usize]) -> Result<TensorView> {
    let junk = vec![UNWRITTEN; lengths.iter().product()];
    Ok(TensorView::from_slice(client, &junk, lengths)?)
}

/// What the output holds where a kernel has not written it.
pub(crate) const UNWRITTEN: f32 = -777.0;

/// The usual arguments of a kernel, with a workgroup for each tile of its f32 output.
pub(crate) struct Setup {
    pub plan: Plan,
    pub input: ViewArg,
    pub output: ViewArg,
    pub grid: GridArg,
    pub held: Distribution,
    pub target: Handle,
}

impl Setup {
    /// Uses two waves, in which each lane holds vectors of 4 consecutive elements.
    pub fn new(
        client: &Client,
        tile: [usize; 2],
        source: &TensorView,
        lengths: &[usize],
    ) -> Result<Self> {
        let junk = vec![UNWRITTEN; lengths.iter().product()];
        let (target, view) = matrix(client, Format::F32, lengths, &junk)?;
        let mut plan = Plan::new(client, tile, 2)?;
        Ok(Setup {
            input: plan.input(source)?,
            output: plan.output(&view)?,
            grid: plan.grid(lengths.iter().copied())?,
            held: plan.raked(4)?,
            plan,
            target,
        })
    }
}

/// Launches `kernel(input, output, grid, .., held)` on a [`Setup`]. It gives the launch's result
/// and the output's buffer.
macro_rules! run {
    ($setup:expr, $kernel:ident($($more:expr),*)) => {{
        let it = $setup;
        let launched = wavetile::launch!(it.plan, $kernel(it.input, it.output, it.grid, $($more,)* it.held));
        (launched, it.target)
    }};
}
pub(crate) use run;

/// The output of a launch that must succeed.
pub(crate) fn result(
    client: &Client,
    (launched, target): (Result<(), Error>, Handle),
) -> Result<Vec<f32>> {
    launched?;
    Ok(reference::decode(&client.read_one(target)?, Format::F32))
}
