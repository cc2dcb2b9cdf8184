//! Lowers what a launch supplies: positions, scalars, lengths, shapes and strides.

use cubecl::ir::{
    Builtin,
    dialect::general::{BufferLenOp, ReadBuiltinOp, ReadScalarOp, ShapeOp, StrideOp},
    prelude::{OperationPtrExt, Typed},
};

use super::{Compiler, Lowered, Node, types::Scalar};
use crate::{
    lanes::{Reg, binary, unary},
    program::{Action, Preset},
};

impl Compiler<'_> {
    pub(super) fn argument(&mut self, node: &Node) -> Lowered {
        let (ctx, info, scalar) = (self.ctx, self.info, node.result_scalar()?);
        match node.name {
            "cube.read_builtin" => {
                let builtin = node.typed::<ReadBuiltinOp>()?.builtin(ctx).0;
                self.builtin(builtin, scalar)
            }
            "cube.read_scalar" => {
                let op = node.typed::<ReadScalarOp>()?;
                let ty = node.op.result(ctx).get_type(ctx);
                let field = info
                    .scalars
                    .iter()
                    .find(|field| field.ty.to_type(ctx) == ty);
                let first = field.ok_or_else(|| node.unsupported())?.offset;
                Ok(self.argument_at(first + op.id(ctx).0 * scalar.bytes(), scalar))
            }
            "cube.buffer_len" => {
                let buffer = node.typed::<BufferLenOp>()?.buffer_idx(ctx).0;
                Ok(self.fixed_metadata(info.buffer_len_index(buffer)))
            }
            "cube.shape" => {
                let tensor = node.typed::<ShapeOp>()?.buffer_idx(ctx).0;
                Ok(self.axis_metadata(info.shape_offset_index(tensor), &node.args[0]))
            }
            _ => {
                let tensor = node.typed::<StrideOp>()?.buffer_idx(ctx).0;
                Ok(self.axis_metadata(info.stride_offset_index(tensor), &node.args[0]))
            }
        }
    }

    fn argument_at(&mut self, offset: usize, scalar: Scalar) -> Vec<Reg> {
        let bytes = scalar.bytes().min(4);
        let offsets = (0..scalar.rows()).map(|row| offset + 4 * row);
        offsets
            .map(|offset| self.code.preset(Preset::Argument { offset, bytes }))
            .collect()
    }

    fn fixed_metadata(&mut self, index: usize) -> Vec<Reg> {
        let scalar = Scalar::index(self.ctx);
        let first = self
            .info
            .sized_meta
            .as_ref()
            .map_or(0, |field| field.offset);
        self.argument_at(first + index * scalar.bytes(), scalar)
    }

    /// An entry of the list whose position is the fixed metadata at `index`.
    fn axis_metadata(&mut self, index: usize, axis: &[Reg]) -> Vec<Reg> {
        let scalar = Scalar::index(self.ctx);
        let list = self.fixed_metadata(index)[0];
        let (first, bytes) = (self.info.dynamic_meta_offset as u32, scalar.bytes() as u32);
        let word = |row: u32| {
            let offset = binary(move |list: u32, axis: u32| {
                let entry = list.wrapping_add(axis).wrapping_mul(bytes);
                entry.wrapping_add(first + 4 * row)
            });
            let offset = self.code.compute(offset, &[list, axis[0]]);
            self.code.emit(Action::Metadata, offset, 1)[0]
        };
        (0..scalar.rows() as u32).map(word).collect()
    }

    fn builtin(&mut self, builtin: Builtin, scalar: Scalar) -> Lowered {
        use Builtin as B;
        let [x, y, z] = self.workgroup_size;
        let (threads, wave_size) = (x * y * z, self.settings.wave_size as u32);
        let cluster = self.cluster as u32;
        let thread = |step, count| Preset::Thread { step, count };
        let preset = match builtin {
            B::UnitPos => thread(1, threads),
            B::UnitPosX => thread(1, x),
            B::UnitPosY => thread(x, y),
            B::UnitPosZ => thread(x * y, z),
            B::UnitPosPlane => thread(1, wave_size),
            B::PlanePos => thread(wave_size, threads),
            B::PlaneDim => Preset::Constant(wave_size),
            B::CubeDim => Preset::Constant(threads),
            B::CubeDimX => Preset::Constant(x),
            B::CubeDimY => Preset::Constant(y),
            B::CubeDimZ => Preset::Constant(z),
            B::CubePosX => Preset::Workgroup { axis: 0 },
            B::CubePosY => Preset::Workgroup { axis: 1 },
            B::CubePosZ => Preset::Workgroup { axis: 2 },
            B::CubeCountX => Preset::GridSize { axis: 0 },
            B::CubeCountY => Preset::GridSize { axis: 1 },
            B::CubeCountZ => Preset::GridSize { axis: 2 },
            B::CubePosCluster | B::CubePosClusterX => {
                let x = self.code.preset(Preset::Workgroup { axis: 0 });
                let rank = self.code.compute(unary(move |x: u32| x % cluster), &[x]);
                return Ok(self.code.cast(Scalar::U32, scalar, &rank));
            }
            B::CubePosClusterY | B::CubePosClusterZ => Preset::Constant(0),
            B::CubeClusterDim | B::CubeClusterDimX => Preset::Constant(cluster),
            B::CubeClusterDimY | B::CubeClusterDimZ => Preset::Constant(1),
            B::AbsolutePosX => {
                return self.digits(scalar, B::CubePosX, &[(B::CubeDimX, Some(B::UnitPosX))]);
            }
            B::AbsolutePosY => {
                return self.digits(scalar, B::CubePosY, &[(B::CubeDimY, Some(B::UnitPosY))]);
            }
            B::AbsolutePosZ => {
                return self.digits(scalar, B::CubePosZ, &[(B::CubeDimZ, Some(B::UnitPosZ))]);
            }
            B::CubeCount => {
                let lower = [(B::CubeCountY, None), (B::CubeCountX, None)];
                return self.digits(scalar, B::CubeCountZ, &lower);
            }
            B::CubePos => {
                let lower = [
                    (B::CubeCountY, Some(B::CubePosY)),
                    (B::CubeCountX, Some(B::CubePosX)),
                ];
                return self.digits(scalar, B::CubePosZ, &lower);
            }
            B::AbsolutePos => {
                return self.digits(scalar, B::CubePos, &[(B::CubeDim, Some(B::UnitPos))]);
            }
        };
        let reg = self.code.preset(preset);
        Ok(self.code.cast(Scalar::U32, scalar, &[reg]))
    }

    /// A mixed-radix number: its leading digit, then each lower radix with its digit.
    fn digits(
        &mut self,
        scalar: Scalar,
        leading: Builtin,
        lower: &[(Builtin, Option<Builtin>)],
    ) -> Lowered {
        let mut number = self.builtin(leading, scalar)?;
        for &(radix, digit) in lower {
            let radix = self.builtin(radix, scalar)?;
            number = self.code.apply("mul", scalar, &[&number, &radix])?;
            if let Some(digit) = digit {
                let digit = self.builtin(digit, scalar)?;
                number = self.code.apply("add", scalar, &[&number, &digit])?;
            }
        }
        Ok(number)
    }
}
