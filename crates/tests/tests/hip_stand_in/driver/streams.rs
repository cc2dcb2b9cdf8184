//! Streams. Their work runs as late as HIP allows: only when something waits for it.

use std::{
    collections::{HashMap, VecDeque},
    ffi::{c_int, c_uint},
};

use cubecl_hip_sys::*;

use super::{
    Chip, Hip, Outcome,
    capture::Capture,
    chips::{CHIPS, current},
    launch::Launch,
    live,
    memory::Transfer,
    require,
};

/// The handle of `hipStreamLegacy`. Like a null handle, it means the default stream.
const LEGACY: usize = 1;

#[derive(Clone)]
pub(super) enum Work {
    Transfer(Transfer),
    Launch(Launch),
    Wait(Point),
}

/// A position in a stream, given as the amount of work that has run.
#[derive(Clone, Copy)]
pub(super) struct Point {
    stream: usize,
    work: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A device's default stream, which synchronises implicitly with its blocking streams.
    Default,
    Blocking,
    NonBlocking,
}

pub(super) struct Stream {
    pub chip: Chip,
    pub kind: Kind,
    pub capture: Option<Capture>,
    key: usize,
    /// A destroyed stream still runs the work that it has queued.
    is_destroyed: bool,
    queue: VecDeque<Work>,
    done: usize,
}

impl Stream {
    fn new(key: usize, chip: Chip, kind: Kind) -> Self {
        let (capture, queue) = (None, VecDeque::new());
        Stream {
            chip,
            kind,
            capture,
            key,
            is_destroyed: false,
            queue,
            done: 0,
        }
    }

    fn end(&self) -> Point {
        Point {
            stream: self.key,
            work: self.done + self.queue.len(),
        }
    }
}

fn default_key(chip: Chip) -> usize {
    0x100 + chip.index
}

pub(super) fn default_streams() -> HashMap<usize, Stream> {
    let streams = CHIPS.map(|chip| Stream::new(default_key(chip), chip, Kind::Default));
    streams.into_iter().map(|it| (it.key, it)).collect()
}

impl Hip {
    pub(super) fn stream(&mut self, handle: hipStream_t) -> Outcome<&mut Stream> {
        let key = match handle.addr() {
            0 | LEGACY => default_key(current()),
            key => key,
        };
        let found = self.streams.get_mut(&key).filter(|it| !it.is_destroyed);
        live(found, "stream", key)
    }

    /// The positions in other streams that the next work on `handle` waits for implicitly.
    pub(super) fn implicit_waits(&mut self, handle: hipStream_t) -> Outcome<Vec<Point>> {
        let &mut Stream { chip, kind, .. } = self.stream(handle)?;
        let mut waits = Vec::new();
        for other in self.streams.values().filter(|it| it.chip == chip) {
            if let (Kind::Default, Kind::Blocking) | (Kind::Blocking, Kind::Default) =
                (kind, other.kind)
            {
                require!(
                    other.capture.is_none(),
                    "the default stream is used while a blocking stream captures"
                );
                waits.push(other.end());
            }
        }
        Ok(waits)
    }

    /// Adds work to a stream, or to the graph that the stream is capturing.
    pub(super) fn submit(&mut self, handle: hipStream_t, work: Work) -> Outcome {
        let waits = self.implicit_waits(handle)?;
        let stream = self.stream(handle)?;
        require!(
            stream.chip == current(),
            "the stream is on device {}, and the thread on device {}",
            stream.chip.index,
            current().index
        );
        match &mut stream.capture {
            Some(capture) => capture.work.push(work),
            None => stream
                .queue
                .extend(waits.into_iter().map(Work::Wait).chain([work])),
        }
        Ok(())
    }

    fn run_to(&mut self, point: Point) -> Outcome {
        loop {
            let stream = self.streams.get_mut(&point.stream).unwrap();
            if stream.done >= point.work {
                return Ok(());
            }
            stream.done += 1;
            let (work, chip, kind) = (stream.queue.pop_front().unwrap(), stream.chip, stream.kind);
            let handle = if kind == Kind::Default {
                0
            } else {
                point.stream
            };
            match work {
                Work::Transfer(copy) => self.memory.run(&copy, chip)?,
                Work::Launch(launch) => self.run_launch(launch, handle, chip)?,
                Work::Wait(other) => self.run_to(other)?,
            }
        }
    }

    /// Runs all the work of a device.
    pub(super) fn drain(&mut self, chip: Chip) -> Outcome {
        let on_chip = self.streams.values().filter(|it| it.chip == chip);
        let mut ends: Vec<_> = on_chip.map(Stream::end).collect();
        ends.sort_by_key(|end| end.stream);
        ends.into_iter().try_for_each(|end| self.run_to(end))
    }

    /// Runs the work that nothing waited for, so that it is checked too.
    pub fn finish(&mut self) -> Outcome {
        CHIPS.into_iter().try_for_each(|chip| self.drain(chip))
    }

    pub fn create_stream(&mut self, handle: &mut hipStream_t, flags: c_uint) -> Outcome {
        require!(
            flags & !hipStreamNonBlocking == 0,
            "{flags:#x} are not flags of a stream"
        );
        let kind = if flags == hipStreamDefault {
            Kind::Blocking
        } else {
            Kind::NonBlocking
        };
        let key = self.new_handle(handle);
        self.streams.insert(key, Stream::new(key, current(), kind));
        Ok(())
    }

    pub fn destroy_stream(&mut self, handle: hipStream_t) -> Outcome {
        let stream = self.stream(handle)?;
        require!(
            stream.kind != Kind::Default,
            "the default stream cannot be destroyed"
        );
        require!(stream.capture.is_none(), "the stream is capturing");
        stream.is_destroyed = true;
        Ok(())
    }

    pub fn synchronize(&mut self, handle: hipStream_t) -> Outcome {
        require!(
            self.stream(handle)?.capture.is_none(),
            "the stream is capturing"
        );
        self.unless_capturing()?;
        let stream = self.stream(handle)?;
        let (mut ends, kind) = (vec![stream.end()], stream.kind);
        if kind == Kind::Default {
            ends.extend(self.implicit_waits(handle)?);
        }
        ends.into_iter().try_for_each(|end| self.run_to(end))
    }

    pub fn device_of_stream(&mut self, handle: hipStream_t, device: &mut c_int) -> Outcome {
        *device = self.stream(handle)?.chip.index as c_int;
        Ok(())
    }
}
