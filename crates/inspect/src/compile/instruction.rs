//! Classifies one AMD instruction from its text. CDNA and RDNA spell many names differently.

use std::fmt;

/// The kind of an instruction. Each instruction has exactly one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// MFMA and WMMA, dense or sparse.
    Matrix,
    /// Every other vector ALU instruction, AGPR moves included. A dual-issue pair is one.
    VectorAlu,
    /// Scalar ALU instructions, scalar loads and branches.
    Scalar,
    /// A global, buffer or flat load to registers.
    GlobalLoad,
    /// A load from global memory straight to LDS.
    DirectLoad,
    /// A global, buffer or flat store.
    GlobalStore,
    /// A load from LDS.
    LdsRead,
    /// A store to LDS.
    LdsWrite,
    /// Atomics, scratch accesses, cache control, and lane permutes that go through the LDS unit.
    OtherMemory,
    /// A workgroup's barrier. On gfx12 and later, this is the barrier's wait, and the barrier's
    /// signal is [`Scalar`](Self::Scalar).
    Barrier,
    /// A wait for a counter of memory operations.
    Wait,
    /// `s_nop`, and RDNA's delays and waits between dependent ALU instructions.
    Nop,
}

impl Kind {
    /// Every kind, in the order of a report.
    pub const ALL: [Kind; 12] = {
        use Kind::*;
        [
            Matrix,
            VectorAlu,
            Scalar,
            GlobalLoad,
            DirectLoad,
            GlobalStore,
            LdsRead,
            LdsWrite,
            OtherMemory,
            Barrier,
            Wait,
            Nop,
        ]
    };

    fn of(text: &str, name: &str) -> Kind {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
        let (unit, operation) = name.split_once('_').unwrap_or((name, ""));
        let does = |verb: &str| operation.starts_with(verb);
        match unit {
            "v" if starts(&["v_mfma", "v_smfmac", "v_wmma", "v_swmmac"]) => Kind::Matrix,
            "v" => Kind::VectorAlu,
            "s" if starts(&["s_nop", "s_delay_alu", "s_wait_alu", "s_waitcnt_depctr"]) => Kind::Nop,
            "s" if does("wait") => Kind::Wait,
            "s" if matches!(operation, "barrier" | "barrier_wait") => Kind::Barrier,
            "s" => Kind::Scalar,
            "global" | "buffer" | "flat" if does("load") => {
                match text.split(['_', ' ']).any(|word| word == "lds") {
                    true => Kind::DirectLoad,
                    false => Kind::GlobalLoad,
                }
            }
            "global" | "buffer" | "flat" if does("store") => Kind::GlobalStore,
            "ds" if does("read") || does("load") => Kind::LdsRead,
            "ds" if does("write") || does("store_") => Kind::LdsWrite,
            _ => Kind::OtherMemory,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Kind::Matrix => "matrix",
            Kind::VectorAlu => "other vector ALU",
            Kind::Scalar => "scalar",
            Kind::GlobalLoad => "global loads",
            Kind::DirectLoad => "direct loads to LDS",
            Kind::GlobalStore => "global stores",
            Kind::LdsRead => "LDS reads",
            Kind::LdsWrite => "LDS writes",
            Kind::OtherMemory => "other memory",
            Kind::Barrier => "barriers",
            Kind::Wait => "waits",
            Kind::Nop => "nops",
        })
    }
}

/// One instruction of a [`Disassembly`](super::Disassembly).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instruction {
    text: String,
    kind: Kind,
}

impl Instruction {
    pub(super) fn new(text: &str) -> Self {
        let name = text.split(' ').next().unwrap_or(text);
        Instruction {
            text: text.to_owned(),
            kind: Kind::of(text, name),
        }
    }

    /// The same branch, with a label in place of its distance.
    pub(super) fn branching_to(&self, label: &str) -> Self {
        match self.name().contains("branch") {
            true => Self::new(&format!("{} {label}", self.name())),
            false => Self::new(&format!("{} ; to {label}", self.text)),
        }
    }

    /// Its name and its operands.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its name, such as `buffer_load_dwordx4`. For a dual-issue pair, that of the first half.
    pub fn name(&self) -> &str {
        self.text.split(' ').next().unwrap_or(&self.text)
    }

    /// Its kind.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether it moves a value to, from or between accumulator registers.
    pub fn is_agpr_move(&self) -> bool {
        self.text.starts_with("v_accvgpr_")
    }

    /// Whether it is a pair of RDNA instructions that are issued together.
    pub fn is_dual_issue(&self) -> bool {
        self.text.starts_with("v_dual_")
    }

    /// Whether it calls a function that the compiler did not inline.
    pub fn is_call(&self) -> bool {
        ["s_swappc_", "s_swap_pc_", "s_call_"]
            .iter()
            .any(|it| self.text.starts_with(it))
    }

    /// The bytes that a load or a store moves for each lane. It is 0 for other kinds.
    pub fn bytes(&self) -> usize {
        let has_two_addresses = ["ds_read2", "ds_write2", "ds_load_2addr", "ds_store_2addr"]
            .iter()
            .any(|it| self.text.starts_with(it));
        self.width() * if has_two_addresses { 2 } else { 1 }
    }

    /// The bytes at each address of a load or a store.
    pub(crate) fn width(&self) -> usize {
        use Kind::*;
        let size = |word: &str| match word {
            "byte" | "ubyte" | "sbyte" => Some(1),
            "short" | "ushort" | "sshort" => Some(2),
            "dword" | "x" => Some(4),
            "dwordx2" | "xy" => Some(8),
            "dwordx3" | "xyz" => Some(12),
            "dwordx4" | "xyzw" => Some(16),
            _ => Some(word.strip_prefix(['b', 'u', 'i'])?.parse::<usize>().ok()? / 8),
        };
        match self.kind {
            // The first size in the name is what each lane moves. In `ds_read_b64_tr_b16`, the
            // second is the size of an element.
            GlobalLoad | DirectLoad | GlobalStore | LdsRead | LdsWrite => {
                self.name().split('_').find_map(size).unwrap_or(0)
            }
            _ => 0,
        }
    }

    /// For a wait, each counter with the number of operations that may stay outstanding:
    /// `s_waitcnt vmcnt(6)` gives `("vmcnt", 6)`, and gfx12's `s_wait_loadcnt 0x6` gives
    /// `("loadcnt", 6)`.
    pub fn wait_counts(&self) -> Vec<(&str, usize)> {
        if self.kind != Kind::Wait {
            return Vec::new();
        }
        let mut words = self.text.split(' ');
        if self.name() == "s_waitcnt" {
            let count = |word| {
                let (counter, count) = str::strip_suffix(word, ')')?.split_once('(')?;
                Some((counter, count.parse().ok()?))
            };
            return words.filter_map(count).collect();
        }
        // The name lists the counters. The operand has one byte for each counter, and the last
        // counter is in the lowest byte.
        let operand = words.next_back().and_then(number).unwrap_or(0) as usize;
        let counters = self
            .name()
            .rsplit('_')
            .take_while(|it| !it.starts_with("wait"));
        let counts = (0..).map(|place| operand >> (8 * place) & 0x3F);
        let mut counts: Vec<_> = counters.zip(counts).collect();
        counts.reverse();
        counts
    }

    /// Whether it waits until no load from global memory is outstanding.
    pub fn waits_for_all_loads(&self) -> bool {
        let counters = ["vmcnt", "loadcnt", "asynccnt", "idle"];
        (self.wait_counts().iter()).any(|(name, count)| *count == 0 && counters.contains(name))
    }
}

/// An operand such as `12`, `-4` or `0x1f`.
pub(super) fn number(operand: &str) -> Option<i64> {
    match operand.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok().map(|it| it as i64),
        None => operand.parse().ok(),
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
