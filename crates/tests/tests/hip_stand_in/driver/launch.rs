//! Checks a launch against its kernel's metadata and the chip, and logs it when its stream reaches it.

use std::ffi::{c_uint, c_void};

use cubecl_hip_sys::*;

use super::{
    Chip, Hip, Outcome,
    chips::{MAX_GRID, MAX_WORKGROUP},
    code_object::{Argument, Function},
    live, require,
    streams::Work,
};

/// The log keeps at most this many bytes of the memory that each pointer argument points to.
const LOGGED_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Launch {
    pub function: Function,
    pub grid: [u32; 3],
    pub workgroup: [u32; 3],
    pub dynamic_lds: usize,
    pub pointers: Vec<usize>,
}

/// A launch, with the arguments and memory that its kernel would have seen.
pub struct Ran {
    pub launch: Launch,
    /// The handle of its stream, which is 0 for the default one.
    pub stream: usize,
    /// The first bytes of the memory that each pointer argument points to.
    pub memory: Vec<Vec<u8>>,
}

impl Ran {
    /// CubeCL's scalars and metadata, which the last pointer leads to, and whatever follows them.
    pub fn info(&self) -> &[u8] {
        self.memory.last().unwrap()
    }
}

impl Launch {
    fn check(&self, chip: Chip) -> Outcome {
        let Launch {
            function: Function { module, kernel },
            grid,
            workgroup,
            ..
        } = self;
        require!(
            module.chip == chip,
            "{} was loaded on another device",
            kernel.name
        );
        let threads: u64 = workgroup.iter().map(|&it| u64::from(it)).product();
        let most = kernel.max_workgroup.min(MAX_WORKGROUP as u64);
        require!(
            (1..=most).contains(&threads),
            "a workgroup of {workgroup:?} is not within the kernel's {most} threads"
        );
        for axis in 0..3 {
            require!(
                (1..=MAX_GRID[axis] as u32).contains(&grid[axis]),
                "a grid of {grid:?} is not within {MAX_GRID:?}"
            );
            require!(
                grid[axis].checked_mul(workgroup[axis]).is_some(),
                "the threads of {grid:?} workgroups of {workgroup:?} do not fit 32 bits"
            );
        }
        let lds = kernel.static_lds + self.dynamic_lds;
        require!(
            lds <= chip.lds,
            "{lds} bytes of LDS are more than the chip's {}",
            chip.lds
        );
        Ok(())
    }
}

impl Hip {
    /// HIP is not told how many arguments there are. It reads as many as the metadata lists.
    ///
    /// # Safety
    ///
    /// `arguments` must point to a pointer to each of them.
    #[allow(clippy::too_many_arguments, reason = "these are HIP's")]
    pub unsafe fn launch(
        &mut self,
        function: hipFunction_t,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        dynamic_lds: c_uint,
        stream: hipStream_t,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Outcome {
        require!(
            !arguments.is_null() && extra.is_null(),
            "the stand-in takes only `kernelParams`"
        );
        let found = self.functions.get(&function.addr());
        let function = live(found, "function", function.addr())?.clone();
        let explicit = function
            .kernel
            .arguments
            .iter()
            .filter(|it| !it.kind.starts_with("hidden_"));
        let mut pointers = Vec::new();
        for (index, Argument { kind, size }) in explicit.enumerate() {
            require!(
                kind == "global_buffer" && *size == size_of::<usize>(),
                "argument {index} is not a pointer, but {size} bytes of kind {kind}"
            );
            // SAFETY: the caller promises this argument, which has the size of a pointer.
            pointers.push(unsafe { arguments.add(index).read().cast::<usize>().read_unaligned() });
        }
        let launch = Launch {
            function,
            grid: [grid_x, grid_y, grid_z],
            workgroup: [x, y, z],
            dynamic_lds: dynamic_lds as usize,
            pointers,
        };
        launch.check(self.stream(stream)?.chip)?;
        self.submit(stream, Work::Launch(launch))
    }

    pub(super) fn run_launch(&mut self, launch: Launch, stream: usize, chip: Chip) -> Outcome {
        let behind = |&pointer: &usize| {
            let bytes = self.memory.room(pointer, chip)?.min(LOGGED_BYTES);
            self.memory.read(pointer, bytes, chip)
        };
        let memory = launch.pointers.iter().map(behind).collect::<Outcome<_>>()?;
        self.ran.push(Ran {
            launch,
            stream,
            memory,
        });
        Ok(())
    }
}
