//! Runs a launch without each of its barriers and waits in turn.

use super::{Grid, RawBytes};
use crate::{AccessKind, SyncPoint};

fn contents(bytes: RawBytes) -> Vec<u8> {
    let mut contents = vec![0; bytes.len()];
    for (offset, byte) in contents.iter_mut().enumerate() {
        bytes.load::<1, 1>(offset, |_, value| *byte = value as u8);
    }
    contents
}

impl Grid<'_> {
    /// It leaves the buffers as they were.
    pub fn probe(&self) -> Vec<SyncPoint> {
        let outputs = self.buffers.iter().zip(&self.program.regions);
        let saved: Vec<_> = outputs
            .filter(|(_, region)| region.has(AccessKind::Write) || region.has(AccessKind::Atomic))
            .map(|(buffer, _)| (buffer.bytes, contents(buffer.bytes)))
            .collect();
        let without = |(number, (instruction, kind))| {
            let skipped = Some(instruction);
            let findings = Grid { skipped, ..*self }.run().findings;
            for (bytes, contents) in &saved {
                for (offset, &byte) in contents.iter().enumerate() {
                    bytes.store::<1, 1>(offset, |_| byte.into());
                }
            }
            let report = findings.into_report(&self.program.name);
            SyncPoint {
                kernel: report.kernel,
                number,
                kind,
                fault: report.faults.into_iter().next(),
            }
        };
        let instructions = self.program.instructions.iter().enumerate();
        let points = instructions.filter_map(|(at, it)| Some((at, it.action.sync_kind()?)));
        points.enumerate().map(without).collect()
    }
}
