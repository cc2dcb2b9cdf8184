//! Lowers operations across the lanes of a wave.

use cubecl::ir::dialect::plane::BroadcastOp;

use super::{Compiler, Lowered, Node, combine::combine, maths::stem, types::Class};
use crate::{
    lanes::Reg,
    program::{Action, Shuffle, WaveAction},
};

impl Compiler<'_> {
    pub(super) fn wave(&mut self, node: &Node) -> Lowered {
        let args = &node.args;
        let mut shuffle = |kind, selector: Reg| {
            let ins = [&[selector], &args[0][..]].concat();
            Ok(self.code.emit(Action::Shuffle(kind), ins, args[0].len()))
        };
        match node.name {
            "plane.shuffle" => shuffle(Shuffle::Index, args[1][0]),
            "plane.shuffle_xor" => shuffle(Shuffle::Xor, args[1][0]),
            "plane.shuffle_up" => shuffle(Shuffle::Up, args[1][0]),
            "plane.shuffle_down" => shuffle(Shuffle::Down, args[1][0]),
            "plane.broadcast" => {
                let lane = node.typed::<BroadcastOp>()?.lane(self.ctx).0;
                let args = vec![args[0].clone(), vec![self.code.word(lane as u32)]];
                self.wave(&Node {
                    name: "plane.shuffle",
                    args,
                    ..*node
                })
            }
            "plane.ballot" => {
                Ok(self
                    .code
                    .emit(Action::Wave(WaveAction::Ballot), args[0].clone(), 4))
            }
            "plane.elect" => Ok(self.code.emit(Action::Wave(WaveAction::Elect), vec![], 1)),
            _ => self.reduction(node),
        }
    }

    fn reduction(&mut self, node: &Node) -> Lowered {
        let (name, scalar) = (stem(node.name), node.scalar(0)?);
        let (scan, name) = name.split_once('_').unwrap_or(("", &name));
        let combine = combine(name, scalar.class()).ok_or_else(|| node.unsupported())?;
        let identity = match (name, scalar.class()) {
            ("prod", Class::F32) => 1f32.to_bits().into(),
            ("prod", Class::F64) => 1f64.to_bits(),
            ("prod", _) => 1,
            _ => 0,
        };
        let mut result = Vec::new();
        for element in node.args[0].chunks(scalar.rows()) {
            let first = (scan == "exclusive").then_some(identity);
            let action = match scan {
                "" => WaveAction::Reduce(combine),
                _ => WaveAction::Scan { combine, first },
            };
            let wide = self.code.widen(scalar, element);
            let combined = self.code.emit(Action::Wave(action), wide, scalar.rows());
            result.extend(self.code.narrow(scalar, &combined));
        }
        Ok(result)
    }
}
