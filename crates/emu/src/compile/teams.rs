//! Lowers teams, barriers in LDS and tensor copies, and finds a kernel's cluster size.

use cubecl::ir::{
    attributes::{ATTR_BUFFER_IO, BufferIOAttr, EntrypointInterface, FuncInterface},
    prelude::{OperationPtrExt, Typed},
    types::cuda::TensorMapType,
};
use cubecl_server::kernel::KernelDefinition;
use pliron::{builtin::op_interfaces::SingleBlockRegionInterface, linked_list::ContainsLinkedList};
use wavetile::isa::{HardwareOp, Operation};

use super::{Compiler, Lowered, Node};
use crate::{
    AccessKind, Fault,
    emulator::Settings,
    program::{Action, POINTER_ROWS, TeamAction},
};

/// The most workgroups in a cluster that every Hopper can run.
const LARGEST_CLUSTER: u32 = 8;
/// The registers of an SM, and the most that `ptxas` gives a thread in multiples of 8.
const REGISTERS: usize = 65536;
const MOST_REGISTERS: usize = 248;

fn require_tensor_copies(settings: Settings, what: &str) -> Result<(), Fault> {
    match settings.has_tensor_copies() {
        true => Ok(()),
        false => Err(Fault::NotOnChip {
            arch: settings.arch,
            reason: format!("{what} need sm_90 with waves of 32, and CubeCL's C++ back end"),
        }),
    }
}

/// The workgroups in each of the kernel's clusters.
pub(super) fn cluster_size(kernel: &KernelDefinition, settings: Settings) -> Result<usize, Fault> {
    let abi = (kernel.body.state().entry_func).get_entrypoint_abi(kernel.body.ctx());
    let Some(size) = abi.and_then(|abi| abi.cluster_dim) else {
        return Ok(1);
    };
    require_tensor_copies(settings, "clusters of workgroups")?;
    match [size.x, size.y, size.z] {
        [x @ 1..=LARGEST_CLUSTER, 1, 1] => Ok(x as usize),
        size => Err(Fault::unsupported(format!(
            "clusters of {size:?} workgroups; it takes up to {LARGEST_CLUSTER} along x"
        ))),
    }
}

/// The registers that each thread starts with, if the kernel says how many workgroups share a CU.
pub(super) fn entry_registers(kernel: &KernelDefinition, threads: usize) -> Option<usize> {
    let ctx = kernel.body.ctx();
    let body = kernel.body.state().module.get_body(ctx, 0);
    let mut ops = body.deref(ctx).iter(ctx);
    ops.find_map(
        |op| match op.as_op::<HardwareOp>(ctx)?.instruction(ctx).operation {
            Operation::Resident { workgroups } => {
                Some((REGISTERS / (threads * workgroups.max(1)) / 8 * 8).min(MOST_REGISTERS))
            }
            _ => None,
        },
    )
}

/// If an argument is a tensor map, the access to its tensor that CubeCL's runtime assumes.
pub(super) fn tensor_map_io(
    kernel: &KernelDefinition,
    index: usize,
    settings: Settings,
) -> Result<Option<BufferIOAttr>, Fault> {
    let (ctx, function) = (kernel.body.ctx(), kernel.body.state().entry_func);
    let argument = function.get_entry_block(ctx).deref(ctx).get_argument(index);
    if !argument.get_type(ctx).deref(ctx).is::<TensorMapType>() {
        return Ok(None);
    }
    require_tensor_copies(settings, "tensor maps")?;
    let stamped = function.get_arg_attr::<BufferIOAttr>(ctx, index, &ATTR_BUFFER_IO);
    Ok(Some(stamped.map_or(BufferIOAttr::ReadWrite, |io| *io)))
}

impl Compiler<'_> {
    /// `operation` is one of those that need tensor copies.
    pub(super) fn team(&mut self, node: &Node, operation: Operation) -> Lowered {
        require_tensor_copies(self.settings, "teams, barriers in LDS and tensor copies")?;
        // The pointers that come first among its operands, and the words after them.
        let (action, pointers, words) = match operation {
            Operation::InitBarrier => (TeamAction::InitBarrier, 1, 1),
            Operation::Arrive => (TeamAction::Arrive, 1, 0),
            Operation::ArriveInCluster => (TeamAction::ArriveInCluster, 1, 1),
            Operation::ExpectBytes => (TeamAction::ExpectBytes, 1, 1),
            Operation::AwaitPhase => (TeamAction::AwaitPhase, 1, 1),
            Operation::LoadBox { rank, workgroups } => {
                let map = self.tensor_map(node, 2, AccessKind::Read)?;
                (TeamAction::LoadBox { map, workgroups }, 3, rank)
            }
            Operation::StoreBox { rank } => {
                let map = self.tensor_map(node, 1, AccessKind::Write)?;
                (TeamAction::StoreBox { map }, 2, rank)
            }
            Operation::AwaitStores => (TeamAction::AwaitStores, 0, 0),
            Operation::SyncCluster => (TeamAction::SyncCluster, 0, 0),
            Operation::EnterTeam { barrier, threads } => {
                (TeamAction::Enter { barrier, threads }, 0, 0)
            }
            Operation::SetRegisters { count, grows } => {
                (TeamAction::SetRegisters { count, grows }, 0, 0)
            }
            _ => return Err(node.unsupported()),
        };
        let rows = [vec![POINTER_ROWS; pointers], vec![1; words]].concat();
        if !node.args.iter().map(Vec::len).eq(rows) {
            let message = format!("{operation:?} takes {pointers} addresses and {words} words");
            return Err(Fault::Invalid { message });
        }
        Ok(self.code.emit(Action::Team(action), node.args.concat(), 0))
    }

    /// The number of the argument that an operand refers to. Records an access of this `kind` to
    /// that argument.
    fn tensor_map(
        &mut self,
        node: &Node,
        operand: usize,
        kind: AccessKind,
    ) -> Result<usize, Fault> {
        let index = self.code.value_of(&node.args[operand][..1]);
        let index = index.map_or(usize::MAX, |index| index as usize);
        let region = self.regions.get_mut(index);
        let region = region.filter(|region| region.tensor_map.is_some());
        let what = "a tensor map that is not an argument, or is chosen at run time";
        region.ok_or_else(|| Fault::unsupported(what))?.accessed[kind as usize] = true;
        Ok(index)
    }
}
