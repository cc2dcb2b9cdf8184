//! The instructions of a code object, as `llvm-objdump` reads them.

use std::{fmt, io::Write, process::Command};

use super::rocm;
use crate::Error;

/// A code object's instructions, in address order. Counts are of the text, not of a run.
#[derive(Clone, Debug)]
pub struct Disassembly {
    lines: Vec<String>,
}

impl Disassembly {
    /// Disassembles a code object.
    pub fn new(code_object: &[u8]) -> Result<Self, Error> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(code_object)?;
        let mut objdump = Command::new(rocm::program("llvm-objdump")?);
        let text = rocm::run(objdump.arg("--disassemble").arg(file.path()))?;
        let lines = (text.lines())
            .filter_map(|line| line.strip_prefix('\t')?.split_once("//"))
            .map(|(instruction, _)| instruction.trim().to_owned())
            .collect();
        Ok(Disassembly { lines })
    }

    /// The name of each instruction, such as `global_load_dwordx4`.
    pub fn mnemonics(&self) -> impl Iterator<Item = &str> {
        (self.lines.iter()).filter_map(|line| line.split_whitespace().next())
    }

    /// How many instructions have a name that starts with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        self.mnemonics()
            .filter(|name| name.starts_with(prefix))
            .count()
    }

    /// How many are vector ALU instructions. RDNA's dual-issue pair is one.
    pub fn vector_alu(&self) -> usize {
        self.count("v_")
    }

    /// The bytes per lane of each load from global memory.
    pub fn global_loads(&self) -> Vec<usize> {
        self.widths(&["global_load_", "buffer_load_", "flat_load_"])
    }

    /// The bytes per lane of each store to global memory.
    pub fn global_stores(&self) -> Vec<usize> {
        self.widths(&["global_store_", "buffer_store_", "flat_store_"])
    }

    fn widths(&self, prefixes: &[&str]) -> Vec<usize> {
        let kinds = (self.mnemonics())
            .filter_map(|name| prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)));
        // CDNA and RDNA spell the sizes differently.
        let bytes = |kind: &str| match kind {
            "dwordx4" | "b128" => 16,
            "dwordx3" | "b96" => 12,
            "dwordx2" | "b64" => 8,
            "dword" | "b32" => 4,
            _ if kind.contains("byte") || kind.ends_with('8') => 1,
            _ => 2,
        };
        kinds.map(bytes).collect()
    }
}

impl fmt::Display for Disassembly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
