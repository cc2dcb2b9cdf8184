//! Shows that the stand-in's checks can fail. Each wrong call here differs from a right one in one way.

use std::{
    ffi::{CString, c_void},
    ptr, thread,
};

use anyhow::{Result, ensure};
use cubecl_hip_sys::*;
use wavetile_inspect::compile::Clang;

use super::{Test, fails_naming, same};
use crate::{
    caller::Caller,
    driver::{Chip, GFX942, GFX950, exports, hip},
    process::{Machine, Scenario},
    rocm::Rtc,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("the_stand_in_catches_wrong_launches", GFX950, launches),
        Scenario::new("the_stand_in_catches_wrong_copies", GFX950, copies),
        Scenario::new(
            "the_stand_in_catches_calls_that_a_capture_forbids",
            GFX950,
            captures,
        ),
    ]
}

pub const TESTS: [Test; 1] = [("a_violation_fails_a_test_that_ignores_it", || {
    let result = Machine::new(Rtc::Newer)?.run(&step(), &[]);
    fails_naming(result, &["hipFree: 0x8 is not a live allocation"])
})];

pub fn step() -> Scenario {
    Scenario::new("a_wrong_free", GFX950, |_| {
        // SAFETY: the stand-in does not read through the pointer.
        unsafe { exports::hipFree(ptr::without_provenance_mut(8)) };
        Ok(())
    })
}

const SOURCE: &str = r#"
extern "C" __global__ void __launch_bounds__(128) reverse(int *data) {
  __shared__ int lds[256];
  lds[data[0]] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = lds[255 - threadIdx.x];
}
extern "C" __global__ void by_value(int *data, int value) { *data = value; }
"#;

fn launches(chip: Chip) -> Result<()> {
    let options = [format!("--offload-arch={}", chip.target), "-O3".to_owned()];
    let code = Clang::find()?.compile_text(SOURCE, &options, chip.arch, 64)?;
    let load = |image: &[u8], name: &str| {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the image is a whole code object or is not ELF, and the name is a C string.
        unsafe {
            hip().load(&mut module, image.as_ptr().cast())?;
            hip().function(&mut function, module, CString::new(name)?.as_ptr())?;
        }
        anyhow::Ok(function)
    };
    let launch = |caller: &Caller, function, [x, y]: [u32; 2], threads, lds, mut address: usize| {
        let mut arguments = [(&raw mut address).cast::<c_void>(); 2];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: no kernel has more than two arguments.
        unsafe {
            hip().launch(
                function,
                x,
                y,
                1,
                threads,
                1,
                1,
                lds,
                caller.stream,
                arguments,
                extra,
            )
        }?;
        caller.synchronize()
    };

    let other = Caller::new(GFX942)?;
    let far = other.allocate(64)?;
    fails_naming(load(&code, "reverse"), &["is for", "gfx950"])?;
    let own = Caller::new(chip)?;
    fails_naming(load(&[0; 64], "reverse"), &["no code object"])?;
    fails_naming(load(&code, "absent"), &["no kernel"])?;

    let (kernel, data) = (load(&code, "reverse")?, own.allocate(64)?);
    // The kernel has 1 KiB of static LDS.
    let (most, one) = (chip.lds as u32 - 1024, [1, 1]);
    same(
        "launches",
        launch(&own, kernel, [(1 << 25) - 1, 65536], 128, most, data + 63)?.len(),
        1,
    )?;
    for (result, words) in [
        (launch(&own, kernel, one, 129, 0, data), "128 threads"),
        (
            launch(&own, kernel, one, 128, most + 1, data),
            "bytes of LDS",
        ),
        (launch(&own, kernel, [1 << 25, 1], 128, 0, data), "32 bits"),
        (launch(&own, kernel, [1, 65537], 128, 0, data), "a grid of"),
        (launch(&own, kernel, [0, 1], 128, 0, data), "a grid of"),
        (
            launch(&own, kernel, one, 128, 0, data + 64),
            "not a live device address",
        ),
        (launch(&own, kernel, one, 128, 0, far), "is on device 1"),
        (
            launch(&other, kernel, one, 128, 0, far),
            "loaded on another device",
        ),
        (
            launch(&own, load(&code, "by_value")?, one, 1, 0, data),
            "argument 1 is not a pointer",
        ),
    ] {
        fails_naming(result, &[words])?;
    }
    Ok(())
}

fn copies(chip: Chip) -> Result<()> {
    let other = Caller::new(GFX942)?;
    let caller = Caller::new(chip)?;
    let (data, mut pinned) = (caller.allocate(64)?, ptr::null_mut());
    fails_naming(other.write(data, &[1]), &["the thread on device 0"])?;
    caller.write(data + 1, &[1; 64])?;
    fails_naming(caller.synchronize(), &["pass the end"])?;

    hip().allocate_pinned(&mut pinned, 8, 0)?;
    let to = ptr::without_provenance_mut(data);
    // SAFETY: the pinned buffer has 8 bytes.
    let upload = || anyhow::Ok(unsafe { hip().upload(to, pinned, 8, caller.stream) }?);
    upload()?;
    // SAFETY: as above.
    unsafe { pinned.cast::<u8>().write(7) };
    fails_naming(caller.synchronize(), &["changed before its copy ran"])?;

    let graph = caller.capture(upload)?;
    caller.replay(graph)?;
    hip().free(to)?;
    fails_naming(caller.replay(graph), &["not a live device address"])?;
    hip().free_pinned(pinned)?;
    fails_naming(caller.replay(graph), &["not a live pinned buffer"])
}

fn captures(chip: Chip) -> Result<()> {
    let (default, mut caller) = (
        Caller::on_default_stream(chip)?,
        Caller::on_default_stream(chip)?,
    );
    hip().create_stream(&mut caller.stream, hipStreamDefault)?;
    let data = caller.allocate(8)?;
    let allocate_in = |mut mode| {
        let allocate = move || {
            hip().exchange_mode(&mut mode)?;
            hip().allocate(&mut ptr::null_mut(), 8)
        };
        thread::spawn(allocate).join().unwrap()
    };
    let graph = caller.capture(|| {
        fails_naming(caller.allocate(8), &["a capture forbids"])?;
        fails_naming(
            allocate_in(hipStreamCaptureMode_hipStreamCaptureModeGlobal),
            &["a capture forbids"],
        )?;
        allocate_in(hipStreamCaptureMode_hipStreamCaptureModeRelaxed)?;
        fails_naming(caller.synchronize(), &["is capturing"])?;
        fails_naming(caller.write(data, &[1]), &["not pinned"])?;
        fails_naming(default.write(data, &[1]), &["the default stream is used"])
    })?;
    ensure!(
        caller.replay(graph)?.is_empty(),
        "a refused call was captured"
    );
    Ok(())
}
