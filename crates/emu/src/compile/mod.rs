//! Turns a kernel's unoptimised IR into a [`Program`]: the walk, and control flow.

mod arguments;
mod buffers;
mod builder;
mod cast;
mod cmma;
mod combine;
mod finish;
mod hardware;
mod maths;
mod memory;
mod mma;
mod teams;
mod types;
mod values;
mod wave;

use std::collections::HashMap;

use cubecl::ir::{
    dialect::{
        BlockPtrExt,
        branch::{IfOp, RangeLoopOp, SwitchOp, WhileOp},
        general::CommentOp,
        synchronization::{SyncOp, SyncScope},
    },
    metadata::Info,
    prelude::{Context, Operation, OperationPtrExt, Ptr, Typed, Value},
};
use cubecl_server::kernel::KernelDefinition;
use pliron::{basic_block::BasicBlock, linked_list::ContainsLinkedList, op::Op};

use self::{
    builder::Builder,
    memory::Local,
    types::{Layout, Scalar},
};
use crate::{
    Fault, Memory,
    emulator::Settings,
    lanes::Reg,
    program::{Action, Program, Region},
};

/// A kernel with this `comment!` may store to the same global bytes from several threads.
const ALLOW_OVERLAPPING_STORES: &str = "wavetile: allow overlapping stores";

pub(crate) fn compile(definition: &KernelDefinition, settings: Settings) -> Result<Program, Fault> {
    let errors = definition.body.pop_errors();
    if !errors.is_empty() {
        let message = errors.join("; ");
        return Err(Fault::Invalid { message });
    }
    let cluster = teams::cluster_size(definition, settings)?;
    let ctx = definition.body.ctx();
    let size = definition.settings.cube_dim;
    let mut compiler = Compiler {
        ctx,
        settings,
        info: &definition.info,
        workgroup_size: [size.x, size.y, size.z],
        cluster,
        code: Builder::default(),
        values: HashMap::new(),
        regions: Vec::new(),
        locals: Vec::new(),
        lds_bytes: 0,
        allows_overlapping_stores: false,
        overfetches: false,
    };
    let entry = definition.body.state().entry_func.get_entry_block(ctx);
    for (index, argument) in entry.arguments(ctx).into_iter().enumerate() {
        Layout::of(ctx, argument.get_type(ctx))?;
        let pointer = compiler.add_region(Memory::Buffer { index, name: None }, 0..0);
        compiler.regions[index].tensor_map = teams::tensor_map_io(definition, index, settings)?;
        compiler.values.insert(argument, pointer);
    }
    compiler.block(entry)?;

    let (bytes, limit) = (compiler.lds_bytes, settings.arch.info().lds_per_workgroup);
    if bytes > limit {
        return Err(Fault::TooMuchLds { bytes, limit });
    }
    let code = finish::finish(compiler.code);
    let mut actions = code.instructions.iter().map(|it| &it.action);
    Ok(Program {
        cluster,
        has_teams: cluster > 1 || actions.any(|it| matches!(it, Action::Team(_))),
        entry_registers: teams::entry_registers(definition, (size.x * size.y * size.z) as usize),
        name: definition.settings.kernel_name.clone(),
        workgroup_size: compiler.workgroup_size,
        instructions: code.instructions,
        registers: code.registers,
        presets: code.presets,
        regions: compiler.regions,
        lds_bytes: bytes,
        allows_overlapping_stores: compiler.allows_overlapping_stores,
    })
}

struct Compiler<'a> {
    ctx: &'a Context,
    settings: Settings,
    info: &'a Info,
    workgroup_size: [u32; 3],
    cluster: usize,
    code: Builder,
    values: HashMap<Value, Vec<Reg>>,
    regions: Vec<Region>,
    locals: Vec<Local>,
    lds_bytes: usize,
    allows_overlapping_stores: bool,
    /// Whether the global loads at this point fetch more than the kernel uses.
    overfetches: bool,
}

/// An operation, with the registers of its operands.
struct Node<'a> {
    ctx: &'a Context,
    op: Ptr<Operation>,
    name: &'a str,
    args: Vec<Vec<Reg>>,
}

/// The registers of an operation's results.
type Lowered = Result<Vec<Reg>, Fault>;

impl Node<'_> {
    fn typed<T: Op>(&self) -> Result<T, Fault> {
        self.op.as_op(self.ctx).ok_or_else(|| self.unsupported())
    }

    fn unsupported(&self) -> Fault {
        Fault::unsupported(format!("the operation `{}`", self.name))
    }

    fn scalar(&self, operand: usize) -> Result<Scalar, Fault> {
        Scalar::of(
            self.ctx,
            self.op.operand(self.ctx, operand).get_type(self.ctx),
        )
    }

    fn result_scalar(&self) -> Result<Scalar, Fault> {
        Scalar::of(self.ctx, self.op.result(self.ctx).get_type(self.ctx))
    }

    fn result_layout(&self) -> Result<Layout, Fault> {
        Layout::of(self.ctx, self.op.result(self.ctx).get_type(self.ctx))
    }
}

impl Compiler<'_> {
    fn block(&mut self, block: Ptr<BasicBlock>) -> Result<(), Fault> {
        let ctx = self.ctx;
        for op in block.deref(ctx).iter(ctx) {
            let name = Operation::get_opid(op, ctx).to_string();
            let args = op.operands(ctx).into_iter().map(|value| {
                self.values
                    .get(&value)
                    .cloned()
                    .ok_or_else(|| Fault::Invalid {
                        message: format!("`{name}` uses a value before it is defined"),
                    })
            });
            let args = args.collect::<Result<_, _>>()?;
            let name = &name;
            let regs = self.lower(&Node {
                ctx,
                op,
                name,
                args,
            })?;
            let mut regs = regs.into_iter();
            for result in op.results(ctx) {
                let rows = Layout::of(ctx, result.get_type(ctx))?.rows;
                self.values
                    .insert(result, regs.by_ref().take(rows).collect());
            }
        }
        Ok(())
    }

    fn lower(&mut self, node: &Node) -> Lowered {
        let (dialect, name) = node
            .name
            .split_once('.')
            .ok_or_else(|| node.unsupported())?;
        match (dialect, name) {
            ("branch" | "sync", _) | ("cube", "comment" | "free" | "printf") => {
                self.statement(node).map(|()| Vec::new())
            }
            ("cube", "read_builtin" | "read_scalar" | "buffer_len" | "shape" | "stride") => {
                self.argument(node)
            }
            ("memory", _) | ("plane", "uniform_load") => self.memory(node),
            ("atomic", _) | ("plane", "atomic_uniform_load") => self.atomic(node),
            ("matrix", _) => self.cmma(node),
            ("plane", _) => self.wave(node),
            ("math" | "cmp" | "bitwise", _) | ("cube", "bool_and" | "bool_or" | "bool_not") => {
                self.elementwise(node)
            }
            ("builtin" | "cube" | "composite" | "vector", _) => self.value(node),
            _ => self.hardware(node),
        }
    }

    /// Adds an instruction that only informs the checker. With the checker off it adds nothing.
    fn tell_checker(&mut self, action: Action, ins: Vec<Reg>) {
        if self.settings.checker {
            self.code.push(action, ins, vec![]);
        }
    }

    fn statement(&mut self, node: &Node) -> Result<(), Fault> {
        let ctx = self.ctx;
        match node.name {
            "branch.if" => {
                let op = node.typed::<IfOp>()?;
                let start = self.code.begin_if(node.args[0][0]);
                self.block(op.then_block(ctx))?;
                self.code.begin_else(&start);
                self.block(op.else_block(ctx))?;
                self.code.end(start);
            }
            "branch.switch" => self.switch(node)?,
            "branch.range_loop" => self.range_loop(node)?,
            "branch.while" => {
                let op = node.typed::<WhileOp>()?;
                let start = self.code.begin_loop();
                self.block(op.before_block(ctx))?;
                self.block(op.after_block(ctx))?;
                self.code.end_loop(start);
            }
            "branch.condition" => self.code.leave_loop_unless(node.args[0][0]),
            "branch.unreachable" => self.code.push(Action::Unreachable, vec![], vec![]),
            "sync.sync" => {
                // The lanes of a wave are always in lockstep.
                let scope = node.typed::<SyncOp>()?.scope(ctx).0;
                if matches!(scope, SyncScope::Cube | SyncScope::Device) {
                    self.code.push(Action::Barrier, vec![], vec![]);
                }
                if scope == SyncScope::Device {
                    self.tell_checker(Action::DeviceFence, vec![]);
                }
            }
            "sync.sync_async_proxy" => self.tell_checker(Action::FenceLds, vec![]),
            "cube.comment" => {
                let op = node.typed::<CommentOp>()?;
                self.allows_overlapping_stores |=
                    op.comment(ctx).as_str() == ALLOW_OVERLAPPING_STORES;
            }
            "branch.yield" | "cube.free" => {}
            _ => return Err(node.unsupported()),
        }
        Ok(())
    }

    fn switch(&mut self, node: &Node) -> Result<(), Fault> {
        let op = node.typed::<SwitchOp>()?;
        let scalar = Scalar::unsigned(8 * node.scalar(0)?.bytes() as u32);
        let mut open = Vec::new();
        for (case, block) in op.cases(self.ctx) {
            let case = self.code.constant(case.value().to_u64(), scalar.rows());
            let matches = self.code.apply("equal", scalar, &[&node.args[0], &case])?;
            let start = self.code.begin_if(matches[0]);
            self.block(block)?;
            self.code.begin_else(&start);
            open.push(start);
        }
        self.block(op.default_block(self.ctx))?;
        open.into_iter()
            .rev()
            .for_each(|start| self.code.end(start));
        Ok(())
    }

    fn range_loop(&mut self, node: &Node) -> Result<(), Fault> {
        let op = node.typed::<RangeLoopOp>()?;
        let scalar = node.scalar(0)?;
        let (first, end, step) = (&node.args[0], &node.args[1], &node.args[2]);
        let counter = self.code.fresh(scalar.rows());
        self.code.assign(&counter, first);
        let start = self.code.begin_loop();
        let index = self.code.read(&counter);
        let goes_on = self.code.apply("less_than", scalar, &[&index, end])?;
        self.code.leave_loop_unless(goes_on[0]);
        self.values.insert(op.iter_var(self.ctx), index.clone());
        self.block(op.loop_body(self.ctx))?;
        let next = self.code.apply("add", scalar, &[&index, step])?;
        self.code.assign(&counter, &next);
        self.code.end_loop(start);
        Ok(())
    }
}
