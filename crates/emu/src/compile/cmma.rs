//! Lowers CubeCL's own `cmma` operations.
//!
//! A kernel cannot observe the layout of a `cmma` fragment, so the emulator uses a simple one that
//! no chip has. Pairs of elements go to the first 32 lanes, round-robin.

use cubecl::ir::{
    FloatKind,
    dialect::matrix::{LoadOp, StoreOp},
    prelude::{Context, TypeHandle},
    types::{
        ArrayType, MatrixShape,
        matrix::{MatrixIdent, MatrixLayout, MatrixType},
    },
};
use half::{bf16, f16};
use wavetile::{Family, Format};

use super::{
    Compiler, Lowered, Node,
    memory::Pointer,
    types::{FRAGMENT_LANES as LANES, Scalar},
};
use crate::{
    Fault,
    lanes::{Reg, ternary, unary},
    matrix::Arithmetic,
    program::{Action, Preset, WaveAction},
};

/// The row-major index of the element that a lane's register holds.
fn element(lane: usize, register: usize) -> usize {
    (register / 2 * LANES + lane % LANES) * 2 + register % 2
}

fn columns(matrix: &MatrixType) -> usize {
    match matrix.ident {
        MatrixIdent::A => matrix.shape.k,
        MatrixIdent::B | MatrixIdent::Accumulator => matrix.shape.n,
    }
}

/// The element type of a matrix, or of an array of registers.
fn element_type(ctx: &Context, handle: TypeHandle) -> Result<Scalar, Fault> {
    let ty = handle.deref(ctx);
    let of_matrix = ty.downcast_ref::<MatrixType>().map(|matrix| matrix.elem_ty);
    let of_array = ty.downcast_ref::<ArrayType>().map(|array| array.inner);
    Scalar::of(ctx, of_matrix.or(of_array).unwrap_or(handle))
}

/// The format of a matrix or an array of registers, if the emulator multiplies such operands.
pub(super) fn operand_format(ctx: &Context, handle: TypeHandle) -> Result<Option<Format>, Fault> {
    Ok(match element_type(ctx, handle)? {
        Scalar::Float(FloatKind::F16) => Some(Format::F16),
        Scalar::Float(FloatKind::BF16) => Some(Format::Bf16),
        _ => None,
    })
}

impl Compiler<'_> {
    pub(super) fn cmma(&mut self, node: &Node) -> Lowered {
        if self.settings.arch.family() == Family::Gfx125 {
            return Err(Fault::NotOnChip {
                arch: self.settings.arch,
                reason: "CubeCL gives it the matrix instructions of RDNA 4, on which LLVM aborts; \
                         use wavetile's `Product`"
                    .into(),
            });
        }
        let ctx = self.ctx;
        let fragment = |this: &Self, operand| {
            let pointer = this.pointer(node, operand)?;
            let matrix = pointer
                .pointee
                .deref(ctx)
                .downcast_ref::<MatrixType>()
                .copied();
            Ok::<_, Fault>((pointer, matrix.ok_or_else(|| node.unsupported())?))
        };
        match node.name {
            "matrix.fill" => {
                let (to, matrix) = fragment(self, 0)?;
                self.store(
                    &to,
                    &node.args[1].repeat(matrix.shape.num_elems(matrix.ident) / LANES),
                )
            }
            "matrix.load" => {
                let ((to, matrix), layout) =
                    (fragment(self, 0)?, node.typed::<LoadOp>()?.layout(ctx).0);
                let places = self.places(node, &matrix, layout)?;
                let values = places
                    .iter()
                    .map(|place| self.load(place))
                    .collect::<Result<Vec<_>, _>>()?;
                self.store(&to, &values.concat())
            }
            "matrix.store" => {
                let ((from, matrix), layout) =
                    (fragment(self, 0)?, node.typed::<StoreOp>()?.layout(ctx).0);
                let (places, values, lane) = (
                    self.places(node, &matrix, layout)?,
                    self.load(&from)?,
                    self.lane(),
                );
                let holds = self
                    .code
                    .compute(unary(|lane: u32| lane < LANES as u32), &[lane]);
                let start = self.code.begin_if(holds[0]);
                for (place, value) in places.iter().zip(values) {
                    self.store(place, &[value])?;
                }
                self.code.end(start);
                Ok(Vec::new())
            }
            "matrix.multiply_accumulate" => {
                let [a, b, c] = [0, 1, 2].map(|operand| {
                    let pointer = self.pointer(node, operand)?;
                    Ok::<_, Fault>((self.load(&pointer)?, pointer.pointee))
                });
                self.multiply_fragments(node, fragment(self, 0)?.1.shape, [a?, b?, c?])
            }
            "matrix.mma_manual" => self.mma(node),
            "matrix.row_index" | "matrix.col_index" => self.mma_position(node),
            _ => Err(node.unsupported()),
        }
    }

    fn lane(&mut self) -> Reg {
        self.code.preset(Preset::Thread {
            step: 1,
            count: self.settings.wave_size as u32,
        })
    }

    /// Where each register's element lies in the memory of a load or a store.
    fn places(
        &mut self,
        node: &Node,
        matrix: &MatrixType,
        layout: MatrixLayout,
    ) -> Result<Vec<Pointer>, Fault> {
        let (start, columns) = (self.pointer(node, 1)?, columns(matrix));
        let bytes = Scalar::of(self.ctx, matrix.elem_ty)?.bytes();
        let ins = [start.regs[1], start.regs[2], self.lane(), node.args[2][0]];
        let place = |register| {
            let offset = ternary(move |start: u64, lane: u32, stride: u32| {
                let index = element(lane as usize, register);
                let (line, within) = match layout {
                    MatrixLayout::ColMajor => (index % columns, index / columns),
                    _ => (index / columns, index % columns),
                };
                start.saturating_add(((line * stride as usize + within) * bytes) as u64)
            });
            let regs = [vec![start.regs[0]], self.code.compute(offset, &ins)].concat();
            Pointer {
                regs,
                pointee: matrix.elem_ty,
                ..start
            }
        };
        Ok((0..matrix.shape.num_elems(matrix.ident) / LANES)
            .map(place)
            .collect())
    }

    /// Stores A * B + C through the operation's last operand.
    fn multiply_fragments(
        &mut self,
        node: &Node,
        shape: MatrixShape,
        operands: [(Vec<Reg>, TypeHandle); 3],
    ) -> Lowered {
        let MatrixShape { m, n, k } = shape;
        let format = operand_format(self.ctx, operands[0].1)?.ok_or_else(|| node.unsupported())?;
        let arithmetic = Arithmetic::of(self.settings.arch, format);
        let mut ins = Vec::new();
        for ((regs, ty), (elements, is_sum)) in
            operands
                .into_iter()
                .zip([(m * k, false), (k * n, false), (m * n, true)])
        {
            let widen = match element_type(self.ctx, ty)? {
                _ if regs.len() * LANES != elements => return Err(node.unsupported()),
                Scalar::Float(FloatKind::F16) if !is_sum => {
                    unary(|bits: u32| f16::from_bits(bits as u16).to_f32())
                }
                Scalar::Float(FloatKind::BF16) if !is_sum => {
                    unary(|bits: u32| bf16::from_bits(bits as u16).to_f32())
                }
                Scalar::Float(FloatKind::F32) if is_sum => unary(|value: f32| value),
                _ => return Err(node.unsupported()),
            };
            ins.extend(
                regs.iter()
                    .flat_map(|&reg| self.code.compute(widen.clone(), &[reg])),
            );
        }
        let multiply = move |operands: &[&[u32]], results: &mut [&mut [u32]]| {
            let at = |index: usize| {
                f32::from_bits(operands[index / 2 / LANES * 2 + index % 2][index / 2 % LANES])
            };
            let mut elements: Vec<f32> = (0..(m + n) * k + m * n).map(at).collect();
            let (factors, sums) = elements.split_at_mut((m + n) * k);
            arithmetic.multiply_add(sums, &factors[..m * k], &factors[m * k..], k);
            for (register, result) in results.iter_mut().enumerate() {
                for (lane, word) in result.iter_mut().enumerate() {
                    *word = sums[element(lane, register)].to_bits();
                }
            }
        };
        let sums = self.code.emit(
            Action::Wave(WaveAction::Hardware(Box::new(multiply))),
            ins,
            m * n / LANES,
        );
        self.store(&self.pointer(node, 3)?, &sums)
    }
}
