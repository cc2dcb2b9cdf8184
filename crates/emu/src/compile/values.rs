//! Lowers constants, casts, vectors, slices and elementwise operations.

use cubecl::ir::{
    attributes::{BoolAttr, FloatAttr, IndexAttr, ZeroAttr},
    dialect::vector::{CompositeExtractOp, CompositeInsertOp},
    prelude::{OperationPtrExt, Typed},
    types::aggregate::SliceType,
};
use pliron::{
    attribute::Attribute,
    builtin::{attributes::IntegerAttr, ops::ConstantOp},
};

use super::{
    Compiler, Lowered, Node,
    maths::stem,
    types::{Layout, Scalar},
};
use crate::{
    Fault,
    lanes::{JUNK, Reg},
    program::POINTER_ROWS,
};

/// The `index`th element of a vector. A scalar stands for every element.
fn element(value: &[Reg], rows: usize, index: usize) -> &[Reg] {
    &value[index * rows % value.len()..][..rows]
}

impl Compiler<'_> {
    pub(super) fn constant(&mut self, attribute: &dyn Attribute, layout: Layout) -> Lowered {
        let bits = if attribute.is::<ZeroAttr>() {
            return Ok(vec![self.code.word(0); layout.rows]);
        } else if let Some(integer) = attribute.downcast_ref::<IntegerAttr>() {
            integer.value().to_u64()
        } else if let Some(index) = attribute.downcast_ref::<IndexAttr>() {
            index.0 as u64
        } else if let Some(float) = attribute.downcast_ref::<FloatAttr>() {
            float.val.to_bits() as u64
        } else if let Some(boolean) = attribute.downcast_ref::<BoolAttr>() {
            boolean.0.into()
        } else {
            let name = attribute.get_attr_id();
            return Err(Fault::unsupported(format!("the constant `{name}`")));
        };
        Ok(self.code.constant(bits, layout.rows))
    }

    pub(super) fn junk(&mut self, layout: Layout) -> Vec<Reg> {
        vec![self.code.word(JUNK >> (32 - 8 * layout.unit)); layout.rows]
    }

    pub(super) fn elementwise(&mut self, node: &Node) -> Lowered {
        let (name, scalar) = (stem(node.name), node.scalar(0)?);
        let rows = (0..node.args.len()).map(|operand| Ok(node.scalar(operand)?.rows()));
        let rows = rows.collect::<Result<Vec<_>, Fault>>()?;
        let mut result = Vec::new();
        for index in 0..node.result_layout()?.rows / node.result_scalar()?.rows() {
            let args = node.args.iter().zip(&rows);
            let args: Vec<_> = args.map(|(arg, &rows)| element(arg, rows, index)).collect();
            result.extend(self.code.apply(&name, scalar, &args)?);
        }
        Ok(result)
    }

    pub(super) fn value(&mut self, node: &Node) -> Lowered {
        let (ctx, args) = (self.ctx, &node.args);
        Ok(match node.name {
            "builtin.constant" => {
                let op = node.typed::<ConstantOp>()?;
                self.constant(&*op.get_value(ctx), node.result_layout()?)?
            }
            "cube.poison" => self.junk(node.result_layout()?),
            "cube.copy" => args[0].clone(),
            "cube.cast" => {
                let (from, to) = (node.scalar(0)?, node.result_scalar()?);
                let elements = args[0].chunks(from.rows());
                elements
                    .flat_map(|value| self.code.cast(from, to, value))
                    .collect()
            }
            "cube.reinterpret_cast" => {
                let from = Layout::of(ctx, node.op.operand(ctx, 0).get_type(ctx))?;
                self.code.repack(from, node.result_layout()?, &args[0])
            }
            "cube.select" => {
                let rows = args[1].len() / args[0].len();
                let choices = args[0]
                    .iter()
                    .zip(args[1].chunks(rows).zip(args[2].chunks(rows)));
                choices
                    .flat_map(|(&condition, (a, b))| self.code.select(condition, a, b))
                    .collect()
            }
            "composite.construct" => {
                self.note_name(node);
                args.concat()
            }
            "composite.extract" => {
                let index = node.typed::<CompositeExtractOp>()?.index(ctx).0;
                args[0][self.field(node, index, node.result_layout()?.rows)?].to_vec()
            }
            "composite.insert" => {
                let index = node.typed::<CompositeInsertOp>()?.index(ctx).0;
                let mut composite = args[0].clone();
                composite[self.field(node, index, args[1].len())?].copy_from_slice(&args[1]);
                composite
            }
            "vector.broadcast" => args[0].repeat(node.result_layout()?.rows / args[0].len()),
            "vector.extract_dynamic" => {
                let mut result = self.junk(node.result_layout()?);
                for (index, value) in args[0].chunks(result.len()).enumerate() {
                    let chosen = self.operand_equals(node, 1, index)?;
                    result = self.code.select(chosen, value, &result);
                }
                result
            }
            "vector.insert_dynamic" => {
                let mut result = Vec::new();
                for (index, old) in args[0].chunks(args[1].len()).enumerate() {
                    let chosen = self.operand_equals(node, 2, index)?;
                    result.extend(self.code.select(chosen, &args[1], old));
                }
                result
            }
            "vector.i_sum" | "vector.f_sum" => self.sum(node.scalar(0)?, &args[0])?,
            "vector.s_dot" | "vector.u_dot" | "vector.f_dot" => {
                self.dot(node.scalar(0)?, &args[0], &args[1])?
            }
            "vector.magnitude" => self.magnitude(node.scalar(0)?, &args[0])?,
            "vector.normalize" => {
                let scalar = node.scalar(0)?;
                let length = self.magnitude(scalar, &args[0])?;
                self.zip("div", scalar, &args[0], &length)?
            }
            _ => return self.hardware(node),
        })
    }

    /// Where a field of `rows` registers lies in the composite that is the first operand.
    fn field(
        &self,
        node: &Node,
        index: usize,
        rows: usize,
    ) -> Result<std::ops::Range<usize>, Fault> {
        let composite = node.op.operand(self.ctx, 0).get_type(self.ctx);
        let start = match composite.deref(self.ctx).is::<SliceType>() && index > 0 {
            true => POINTER_ROWS + (index - 1) * rows,
            false => index * rows,
        };
        let length = node.args[0].len() / rows;
        if start + rows > node.args[0].len() {
            let message = format!("a vector of {length} elements has no element {index}");
            return Err(Fault::Invalid { message });
        }
        Ok(start..start + rows)
    }

    fn operand_equals(&mut self, node: &Node, operand: usize, value: usize) -> Result<Reg, Fault> {
        let scalar = node.scalar(operand)?;
        let value = self.code.constant(value as u64, scalar.rows());
        Ok(self
            .code
            .apply("equal", scalar, &[&node.args[operand], &value])?[0])
    }

    fn zip(&mut self, name: &str, scalar: Scalar, a: &[Reg], b: &[Reg]) -> Lowered {
        let mut result = Vec::new();
        for (index, a) in a.chunks(scalar.rows()).enumerate() {
            result.extend(
                self.code
                    .apply(name, scalar, &[a, element(b, scalar.rows(), index)])?,
            );
        }
        Ok(result)
    }

    fn sum(&mut self, scalar: Scalar, vector: &[Reg]) -> Lowered {
        let (first, rest) = vector.split_at(scalar.rows());
        let add = |sum: Vec<Reg>, next| self.code.apply("add", scalar, &[&sum, next]);
        rest.chunks(scalar.rows()).try_fold(first.to_vec(), add)
    }

    fn dot(&mut self, scalar: Scalar, a: &[Reg], b: &[Reg]) -> Lowered {
        let products = self.zip("mul", scalar, a, b)?;
        self.sum(scalar, &products)
    }

    fn magnitude(&mut self, scalar: Scalar, vector: &[Reg]) -> Lowered {
        let square = self.dot(scalar, vector, vector)?;
        self.code.apply("sqrt", scalar, &[&square])
    }
}
