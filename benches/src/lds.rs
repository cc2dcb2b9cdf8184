//! The LDS microbenchmarks. They time stores and loads in CK's layout, a padded layout and the
//! solver's layout, and print the conflicts that the bank model predicts for each.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use wavetile::{Banks, Target, lds::Direction};
use wavetile_inspect::banks::Cost;
use wavetile_suite::{
    Device,
    shuffle::{Choice, Loops, Offsets, Shuffle},
};

use crate::timing::{Bench, OURS, Options, Record, median};

/// Enough to fill a CU several times over.
const WORKGROUPS_PER_CU: usize = 16;
/// The iterations of the timed loop. There are enough for a launch to last milliseconds.
const TURNS: usize = 4096;
const OFFSETS: [(Offsets, &str); 2] = [
    (Offsets::Hoisted, "hoisted"),
    (Offsets::Recomputed, "recomputed"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Untimed launches before each measurement.
    #[arg(long, default_value_t = 3)]
    warmup: usize,
    /// Timed launches; the median counts.
    #[arg(long, default_value = "10")]
    iters: std::num::NonZeroUsize,
}

pub fn run(bench: &Bench, arguments: &Arguments) -> Result<()> {
    let target = Target::of(&bench.client)?;
    let all = [
        Shuffle::microbenchmarks(&target)?,
        Shuffle::working_tiles(&target)?,
    ]
    .concat();
    let any_process = Options {
        share: None,
        ..bench.options.clone()
    };
    let (device, names) = (
        bench.options.device,
        all.iter().map(|one| one.name.as_str()),
    );
    ensure!(
        names.clone().any(|name| any_process.wants(name)),
        "no benchmark matches {:?}; those of {device} are\n  {}",
        bench.options.filter,
        names.collect::<Vec<_>>().join("\n  ")
    );
    let (workgroups, turns) = match device {
        Device::Emulator(_) => {
            eprintln!("{device} checks the data, but its times say nothing of a GPU");
            (1, 1)
        }
        _ => (
            target.compute_units.unwrap_or(128) * WORKGROUPS_PER_CU,
            TURNS,
        ),
    };
    let run = Run {
        bench,
        arguments,
        target,
        workgroups,
        turns,
    };
    if bench.options.share.is_none_or(|share| share == 0) {
        let speed = format!("{:>9} {:>7}", "GB/s", "vs ck");
        println!("{:<73} {:>17} {:>17}", "", "offsets hoisted", "recomputed");
        println!(
            "{:<34} access layout   width conflicts cycles {speed} {speed}",
            "benchmark"
        );
    }
    for shuffle in all.iter().filter(|one| bench.options.wants(&one.name)) {
        run.shuffle(shuffle).with_context(|| shuffle.name.clone())?;
    }
    Ok(())
}

struct Run<'a> {
    bench: &'a Bench,
    arguments: &'a Arguments,
    target: Target,
    workgroups: usize,
    turns: usize,
}

impl Run<'_> {
    fn shuffle(&self, shuffle: &Shuffle) -> Result<()> {
        let mut all = Vec::new();
        for choice in Choice::ALL {
            for (offsets, _) in OFFSETS {
                all.push(Loops::new(
                    &self.bench.client,
                    shuffle,
                    choice,
                    offsets,
                    self.workgroups,
                )?);
            }
        }
        let passes = self.workgroups * self.turns * all[0].passes_in_turn();
        let bytes =
            passes * shuffle.writer.shape().iter().product::<usize>() * shuffle.format.bytes();
        if self.bench.options.share.is_some() {
            // These launches compile the kernels, which can happen while another process is timing.
            self.bench
                .seconds(1, || all.iter().try_for_each(|loops| loops.launch([1, 1])))?;
        }
        let _turn = self.bench.take_turn()?;
        for access in shuffle.accesses() {
            let direction = access.direction();
            let times = self.time(&all, direction)?;
            all.iter().try_for_each(Loops::check)?;
            for (choice, seconds) in Choice::ALL.into_iter().zip(times.chunks(OFFSETS.len())) {
                let layout = shuffle.layout(&self.target, choice, 1)?;
                let cost = Cost::from(Banks::of_target(&self.target).conflicts(&layout, &access)?);
                let who = match choice {
                    Choice::Ck => "ck",
                    Choice::Padded => "padded",
                    Choice::Solved => OURS,
                };
                let (
                    name,
                    Cost {
                        width,
                        ways,
                        cycles,
                        ..
                    },
                ) = (&shuffle.name, cost);
                print!(
                    "{name:<34} {direction:<6} {who:<8} {width:>3} B {:>9} {cycles:>6}",
                    cost.verdict()
                );
                let model = json!({"direction": direction.to_string(), "ways": ways, "cycles": passes * cycles});
                for (((_, offsets), seconds), ck) in OFFSETS.into_iter().zip(seconds).zip(&times) {
                    print!(
                        " {:>9.0} {:>6.2}x",
                        bytes as f64 / seconds / 1e9,
                        ck / seconds
                    );
                    self.bench.options.save(&Record {
                        job: format!("{name} {direction}, {offsets}"),
                        who: who.into(),
                        microseconds: seconds * 1e6,
                        bytes,
                        spec: Some(json!({ "lds": model })),
                    })?;
                }
                println!();
            }
        }
        Ok(())
    }

    /// The seconds of one launch of each kernel. The launches are interleaved, so that all kernels
    /// run at the same clock rate.
    fn time(&self, all: &[Loops], direction: Direction) -> Result<Vec<f64>> {
        let turns = match direction {
            Direction::Store => [self.turns, 1],
            Direction::Load => [1, self.turns],
        };
        let Arguments { warmup, iters, .. } = *self.arguments;
        let mut samples = vec![Vec::new(); all.len()];
        for round in 0..warmup.saturating_add(iters.get()) {
            for (loops, samples) in all.iter().zip(&mut samples) {
                let seconds = self.bench.seconds(1, || loops.launch(turns))?;
                samples.extend((round >= warmup).then_some(seconds));
            }
        }
        Ok(samples.into_iter().map(median).collect())
    }
}
