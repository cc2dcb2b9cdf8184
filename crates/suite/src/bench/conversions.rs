//! The jobs that convert, transpose, quantise or dequantise a matrix. Their checks are exact.

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile::{
    Format::{self, Bf16},
    Overflow, TensorView,
    quant::{QuantizedTensor, Scheme},
};
use wavetile_kernels::{convert, dequantize, quantize};

use super::{
    noise::Input,
    spot::{ensure_row, sample},
    work::{Set, Work, Workspace},
};
use crate::{
    four_bits::reference::Parts,
    quantization::reference,
    reference::{decode, encode},
};

/// The rows of a result that are checked.
const ROWS: usize = 4;

/// Except in a transposition, either the input or the output is bf16. The blocks of a scheme lie
/// within one row.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Convert(Format),
    Transpose(Format),
    Quantize(Scheme),
    Dequantize(Scheme),
}

#[derive(Clone, Copy)]
pub(super) struct Conversion {
    pub kind: Kind,
    /// The lengths of the input.
    pub lengths: [usize; 2],
}

impl Work for Conversion {
    fn shape(&self) -> String {
        format!("{} x {}", self.lengths[0], self.lengths[1])
    }

    fn bytes(&self) -> usize {
        let of = |format: Format| format.bytes_for(self.lengths[0] * self.lengths[1]);
        match self.kind {
            Kind::Convert(format) => of(Bf16) + of(format),
            Kind::Transpose(format) => 2 * of(format),
            Kind::Quantize(scheme) | Kind::Dequantize(scheme) => {
                let scales: usize = scheme.block().scale_lengths(&self.lengths).iter().product();
                of(Bf16) + of(scheme.format()) + scheme.scale_format().bytes_for(scales)
            }
        }
    }

    fn smaller(&self) -> Option<Box<dyn Work>> {
        let [rows, columns] = self.lengths;
        // An odd number of rows stays odd.
        let lengths = [(rows / 2) | (rows % 2), columns];
        (rows > 256).then(|| Box::new(Conversion { lengths, ..*self }) as _)
    }

    fn set(&self, client: &Client, number: usize, _: &mut Workspace) -> Result<Set> {
        let input = |format| Input::new(client, format, &self.lengths, 2 * number);
        match self.kind {
            Kind::Convert(format) => converting(client, input(Bf16)?, format, false),
            Kind::Transpose(format) => converting(client, input(format)?, format, true),
            Kind::Quantize(scheme) => quantizing(client, input(Bf16)?, scheme),
            Kind::Dequantize(scheme) => {
                let lengths = scheme.block().scale_lengths(&self.lengths);
                let scales = Input::new(client, scheme.scale_format(), &lengths, 2 * number + 1)?;
                dequantizing(client, input(scheme.format())?, scales, scheme)
            }
        }
    }
}

fn converting(client: &Client, input: Input, format: Format, transposes: bool) -> Result<Set> {
    let source = match transposes {
        true => input.view.transpose()?,
        false => input.view.clone(),
    };
    let [rows, columns] = source.matrix_lengths();
    let output = TensorView::empty(client, format, &[rows, columns])?;
    let result = output.clone();
    let check_row = move |client: &Client, row| {
        let values = match transposes {
            true => Vec::from_iter((0..columns).map(|it| input.at(0, it, row) as f32)),
            false => input.row(row),
        };
        let expected = decode(&encode(&values, format, Overflow::Saturate), format);
        ensure_row(client, &result, row, &expected)
    };
    Ok(Set {
        outputs: vec![output.clone()],
        launch: Box::new(move |client| Ok(convert(client, &source, &output, Overflow::Saturate)?)),
        check: Box::new(move |client| some_rows(rows, |row| check_row(client, row))),
    })
}

fn quantizing(client: &Client, input: Input, scheme: Scheme) -> Result<Set> {
    let (source, [rows, columns]) = (input.view.clone(), input.view.matrix_lengths());
    let output = QuantizedTensor::empty(client, scheme, &[rows, columns])?;
    let result = output.clone();
    let check_row = move |client: &Client, row| {
        let (values, lengths) = (input.row(row), [1, columns]);
        let (codes, scales) = match scheme.format().fp8_family() {
            Some(_) => reference::quantize(&values, &lengths, scheme),
            None => {
                let parts = Parts::of(&values, &lengths, scheme, Vec::new());
                (parts.codes, parts.scales)
            }
        };
        ensure_row(client, result.scales(), row, &scales).context("in the scales")?;
        let codes = decode(&codes, scheme.format());
        ensure_row(client, result.codes(), row, &codes).context("in the codes")
    };
    Ok(Set {
        outputs: output.parts().cloned().collect(),
        launch: Box::new(move |client| Ok(quantize(client, &source, &output)?)),
        check: Box::new(move |client| some_rows(rows, |row| check_row(client, row))),
    })
}

fn dequantizing(client: &Client, codes: Input, scales: Input, scheme: Scheme) -> Result<Set> {
    let source = QuantizedTensor::new(&codes.view, &scales.view, scheme)?;
    let [rows, columns] = codes.view.matrix_lengths();
    let output = TensorView::empty(client, Bf16, &[rows, columns])?;
    let result = output.clone();
    let check_row = move |client: &Client, row| {
        let codes = encode(&codes.row(row), scheme.format(), Overflow::Saturate);
        let scales = reference::spread(&scales.row(row), &[1, columns], scheme.block());
        let expected = reference::dequantize(&codes, scheme.format(), &scales, Bf16);
        ensure_row(client, &result, row, &decode(&expected, Bf16))
    };
    Ok(Set {
        outputs: vec![output.clone()],
        launch: Box::new(move |client| Ok(dequantize(client, &source, &output)?)),
        check: Box::new(move |client| some_rows(rows, |row| check_row(client, row))),
    })
}

fn some_rows(rows: usize, check: impl Fn(usize) -> Result<()>) -> Result<()> {
    sample(rows, ROWS).into_iter().try_for_each(check)
}
