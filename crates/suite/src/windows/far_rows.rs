//! Small matrices whose rows lie so far apart that their windows need 64-bit addresses.

use anyhow::{Context, Result};
use cubecl::{client::Client, server::Handle};
use wavetile::{
    Descriptor, EpilogueSpec, Format,
    Format::{Bf16, E4m3, F32},
    Output, Overflow, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, convert, quantize};

use super::huge::{lacks_room, part};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{
        Bounded, DENSE, Order::Columns, Tensor, ensure_within, expect_quantized, integer, product,
        signed,
    },
    reference,
};

/// The last row starts just past 4 GiB, where a 32-bit offset would wrap.
const ROWS: usize = 33;
const PITCH: usize = (1 << 32) / (ROWS - 1);
const COLUMNS: usize = 200;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(windows_with_64_bit_addresses_convert_plain_and_transposed),
        case!(windows_with_64_bit_addresses_quantise),
    ]
}

/// The operands are copied with `cp.async` where the device has it.
pub(crate) fn instruction_cases() -> Vec<Case> {
    vec![case!(gemm_reads_and_writes_with_64_bit_addresses)]
}

struct Far {
    view: TensorView,
    handle: Handle,
    /// In bytes.
    pitch: usize,
}

impl Far {
    /// With `extra` more elements from one row to the next. An odd `extra` makes the rows
    /// misaligned.
    fn new(client: &Client, format: Format, extra: usize) -> Result<Self> {
        let pitch = PITCH + extra * format.bytes();
        let descriptor = Descriptor::new(&[ROWS, COLUMNS], &[pitch / format.bytes(), 1])?;
        let handle = client.empty(descriptor.span() * format.bytes());
        let view = TensorView::new(&handle, format, descriptor)?;
        Ok(Far {
            view,
            handle,
            pitch,
        })
    }

    /// Copies `source` to far-apart rows, and checks that each row is at the right address.
    fn copy_of(client: &Client, source: &Tensor, extra: usize) -> Result<Self> {
        let far = Far::new(client, source.view.format(), extra)?;
        convert(client, &source.view, &far.view, Overflow::Saturate)?;
        let exact = source
            .values
            .iter()
            .map(|&value| Bounded { value, error: 0.0 });
        far.expect(client, &Vec::from_iter(exact))?;
        Ok(far)
    }

    /// Reads each row by itself, so that its address does not depend on any kernel.
    fn expect(&self, client: &Client, expected: &[Bounded]) -> Result<()> {
        let (format, mut found) = (self.view.format(), Vec::new());
        for row in 0..ROWS {
            let bytes = part(
                client,
                &self.handle,
                row * self.pitch,
                COLUMNS * format.bytes(),
            )?;
            found.extend(reference::decode(&bytes, format).into_iter().map(f64::from));
        }
        ensure_within(&found, expected, |_| 0.0).with_context(|| self.view.to_string())
    }
}

fn windows_with_64_bit_addresses_convert_plain_and_transposed(client: &Client) -> Result<Outcome> {
    if let Some(skipped) = lacks_room(client) {
        return Ok(skipped);
    }
    for (order, extra) in [(DENSE, 3), (Columns(0), 3), (Columns(0), 0)] {
        let source = Tensor::drawn(client, Bf16, &[ROWS, COLUMNS], order, signed)?;
        let far = Far::copy_of(client, &source, extra)?;
        let back = Tensor::output(client, F32, &[ROWS, COLUMNS], order)?;
        convert(client, &far.view, &back.view, Overflow::Saturate)?;
        back.expect(client, &source.values)
            .with_context(|| far.view.to_string())?;
    }
    Ok(Outcome::Passed)
}

fn windows_with_64_bit_addresses_quantise(client: &Client) -> Result<Outcome> {
    if let Some(skipped) = lacks_room(client) {
        return Ok(skipped);
    }
    let source = Tensor::drawn(client, Bf16, &[ROWS, COLUMNS], DENSE, signed)?;
    let far = Far::copy_of(client, &source, 0)?;
    let codes = Tensor::output(client, E4m3, &[ROWS, COLUMNS], DENSE)?;
    let scales = Tensor::output(client, F32, &[ROWS, 2], DENSE)?;
    let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    quantize(
        client,
        &far.view,
        &QuantizedTensor::new(&codes.view, &scales.view, scheme)?,
    )?;
    let expected = Vec::from_iter(source.values.iter().map(|&value| Bounded::sum([value])));
    expect_quantized(client, &codes, &scales, 128, &expected)?;
    Ok(Outcome::Passed)
}

fn gemm_reads_and_writes_with_64_bit_addresses(client: &Client) -> Result<Outcome> {
    if let Some(skipped) = lacks_room(client) {
        return Ok(skipped);
    }
    let a = Tensor::drawn(client, Bf16, &[ROWS, COLUMNS], DENSE, integer)?;
    let b = Tensor::drawn(client, Bf16, &[COLUMNS; 2], DENSE, integer)?;
    let (far, d) = (Far::copy_of(client, &a, 0)?, Far::new(client, F32, 0)?);
    Gemm::new(&far.view, &b.view).launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    d.expect(
        client,
        &product(&a.values, &b.values, 1, [ROWS, COLUMNS, COLUMNS]),
    )?;
    Ok(Outcome::Passed)
}
