//! How values of CubeCL's types are stored in registers.

use cubecl::ir::{
    ElemType, FloatKind,
    interfaces::ScalarType,
    prelude::{Context, ContextExt, TypeHandle, type_cast},
    types::{
        ArrayType, AtomicType, PointerType, VectorType, aggregate::SliceType, cuda::TensorMapType,
        matrix::MatrixType,
    },
};
use pliron::printable::Printable;

use crate::{Fault, program::POINTER_ROWS};

/// The lanes that hold one of CubeCL's matrices.
pub(super) const FRAGMENT_LANES: usize = 32;

/// The type of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scalar {
    Bool,
    Int { bits: u32, signed: bool },
    Float(FloatKind),
}

/// The types that arithmetic is done in. Narrower ones are widened to these.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    U32,
    I32,
    U64,
    I64,
    F32,
    F64,
}

impl Scalar {
    pub const U32: Scalar = Scalar::unsigned(32);
    pub const U64: Scalar = Scalar::unsigned(64);

    pub const fn unsigned(bits: u32) -> Self {
        let signed = false;
        Scalar::Int { bits, signed }
    }

    pub fn index(ctx: &Context) -> Self {
        Scalar::unsigned(ctx.address_type().size_bits() as u32)
    }

    /// The element type of a scalar, a vector or an atomic.
    pub fn of(ctx: &Context, handle: TypeHandle) -> Result<Self, Fault> {
        let ty = handle.deref(ctx);
        if let Some(vector) = ty.downcast_ref::<VectorType>() {
            return Scalar::of(ctx, vector.inner);
        }
        if let Some(atomic) = ty.downcast_ref::<AtomicType>() {
            return Scalar::of(ctx, atomic.inner);
        }
        use FloatKind::{BF16, E4M3, E5M2, F16, F32, F64, Flex32, TF32, UE8M0};
        match type_cast::<dyn ScalarType>(&*ty).map(|scalar| scalar.elem_type(ctx)) {
            Some(ElemType::Bool) => Ok(Scalar::Bool),
            Some(ElemType::Index) => Ok(Scalar::index(ctx)),
            Some(int @ (ElemType::Int(_) | ElemType::UInt(_))) => Ok(Scalar::Int {
                bits: int.size_bits() as u32,
                signed: int.is_signed_int(),
            }),
            Some(ElemType::Float(Flex32 | TF32)) => Ok(Scalar::Float(F32)),
            Some(ElemType::Float(kind @ (E4M3 | E5M2 | UE8M0 | F16 | BF16 | F32 | F64))) => {
                Ok(Scalar::Float(kind))
            }
            _ => Err(Fault::unsupported(format!(
                "the type `{}`",
                handle.disp(ctx)
            ))),
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Scalar::Bool => 1,
            Scalar::Int { bits, .. } => bits as usize / 8,
            Scalar::Float(kind) => ElemType::Float(kind).size(),
        }
    }

    pub fn rows(self) -> usize {
        self.bytes().div_ceil(4)
    }

    pub fn class(self) -> Class {
        match self {
            Scalar::Bool => Class::U32,
            Scalar::Int { bits, signed } => match (bits, signed) {
                (64, false) => Class::U64,
                (64, true) => Class::I64,
                (_, false) => Class::U32,
                (_, true) => Class::I32,
            },
            Scalar::Float(FloatKind::F64) => Class::F64,
            Scalar::Float(_) => Class::F32,
        }
    }
}

/// A value is `rows` registers, each of which holds `unit` of its bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub rows: usize,
    pub unit: usize,
}

impl Layout {
    pub fn of(ctx: &Context, handle: TypeHandle) -> Result<Self, Fault> {
        let ty = handle.deref(ctx);
        let repeat = |inner, count: usize| {
            let Layout { rows, unit } = Layout::of(ctx, inner)?;
            let rows = rows.saturating_mul(count);
            Ok(Layout { rows, unit })
        };
        let words = |rows| Ok(Layout { rows, unit: 4 });
        if let Some(vector) = ty.downcast_ref::<VectorType>() {
            repeat(vector.inner, vector.vectorization)
        } else if let Some(array) = ty.downcast_ref::<ArrayType>() {
            repeat(array.inner, array.length)
        } else if let Some(matrix) = ty.downcast_ref::<MatrixType>() {
            repeat(
                matrix.elem_ty,
                matrix.shape.num_elems(matrix.ident) / FRAGMENT_LANES,
            )
        } else if let Some(atomic) = ty.downcast_ref::<AtomicType>() {
            repeat(atomic.inner, 1)
        } else if ty.is::<PointerType>() || ty.is::<TensorMapType>() {
            words(POINTER_ROWS)
        } else if ty.is::<SliceType>() {
            words(POINTER_ROWS + 2 * Scalar::index(ctx).rows())
        } else {
            let scalar = Scalar::of(ctx, handle)?;
            Ok(Layout {
                rows: scalar.rows(),
                unit: scalar.bytes().min(4),
            })
        }
    }

    pub fn bytes(self) -> usize {
        self.rows.saturating_mul(self.unit)
    }
}
