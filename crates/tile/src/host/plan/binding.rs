//! Binds the buffer of a view to a launch.

use std::{cell::RefCell, ops::Range};

use cubecl::{prelude::*, server::BufferBinding};

use super::Role;

/// A launcher has no field for our own data, so the data is thread-local. This suffix on the
/// launcher's private copy of the kernel's name shows that the thread-local data belongs to that
/// launcher.
const NOTED: &str = "_wavetile";

/// The allocation, the bytes and the role of a view.
type Note = (usize, Range<usize>, Role);

thread_local! {
    /// The views of global memory in the launch that this thread is putting together.
    static BOUND: RefCell<Vec<Note>> = const { RefCell::new(Vec::new()) };
}

/// The buffer of a view of global memory.
#[derive(Clone, Debug)]
pub(super) struct Binding {
    pub buffer: BufferBinding,
    /// From the start of `buffer` to the end of the view, counted within the allocation.
    pub bytes: Range<usize>,
}

impl Binding {
    /// Adds the buffer to `launcher`. If this view and an earlier one form an in-place update, it
    /// returns the number of the earlier view.
    ///
    /// The kernel must reach both views through the earlier buffer. CubeCL promises its compilers
    /// that two buffers never overlap, so with two buffers LLVM could move a load below a barrier
    /// on AMD.
    pub fn register(
        &self,
        launcher: &mut KernelLauncher,
        role: Role,
        is_reported: bool,
        plan_has_output: bool,
    ) -> Option<usize> {
        let (buffer, bytes) = (self.buffer.clone(), self.bytes.clone());
        let id = buffer.memory.id().value;
        let alias = BOUND.with_borrow_mut(|bound| {
            if !launcher.settings.kernel_name.ends_with(NOTED) {
                launcher.settings.kernel_name.push_str(NOTED);
                bound.clear();
            }
            let is_in_place = |(other, range, other_role): &Note| {
                let roles = [role, *other_role];
                (*other, range) == (id, &bytes)
                    && (roles.contains(&Role::Output) || !roles.contains(&Role::Input))
            };
            let alias = bound.iter().position(is_in_place);
            bound.push((id, bytes, role));
            alias
        });

        // If the launch fails, CubeCL fails later reads of the buffers that are declared as
        // written. A kernel can store through `&View`, so its signature does not show which buffers
        // it writes. If the launch returns errors itself, an input never needs that declaration.
        // Otherwise, if the plan has no output, the caller may have meant any input as an output.
        let is_spared = is_reported && role != Role::Output;
        if is_spared {
            launcher.declare_io(BufferIOAttr::ReadOnly);
        } else if role == Role::Output || !plan_has_output {
            launcher.declare_io(BufferIOAttr::ReadWrite);
        }
        let length = buffer.size_in_used() as usize;
        // SAFETY: the length is the binding's own size, and the elements are bytes.
        let argument = unsafe { BufferArg::from_raw_parts_binding(buffer, length) };
        launcher.register_buffer(argument, 1);
        if is_spared {
            // The declaration also holds for any later buffers of the same parameter.
            launcher.declare_io(BufferIOAttr::ReadWrite);
        }
        alias
    }
}
