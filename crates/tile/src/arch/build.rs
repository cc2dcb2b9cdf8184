//! What is known of the kernel that is being built, and how a mistake in it is reported.

use std::{
    collections::BTreeMap,
    fmt::{self, Display},
    hash::{Hash, Hasher},
    num::NonZeroU64,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cubecl::prelude::*;

/// State that lasts while one kernel is built. CubeCL's context owns one of each such type.
pub(in crate::algebra) trait PerKernel: Default + Send + 'static {
    /// Calls `visit` on the state of the kernel that `scope` belongs to.
    fn with<T>(scope: &Scope, visit: impl FnOnce(&mut Self) -> T) -> T {
        let data = &mut scope.ctx_mut().aux_data;
        let known = data.iter().find(|(_, item)| item.is::<Self>());
        let known = known.map(|(key, _)| key);
        let key = known.unwrap_or_else(|| data.insert(Box::<Self>::default()));
        visit(data[key].downcast_mut().expect("this key holds the state"))
    }
}

/// Whether the kernel that is being built has a mistake.
#[derive(Default)]
pub(in crate::algebra) struct Build {
    /// The first mistake that was found in the kernel.
    mistake: Option<String>,
    /// Where the caller of `launch!` looks for that mistake.
    mailbox: Mailbox,
}

impl PerKernel for Build {}

impl Build {
    /// Also sends the kernel's mistake to `mailbox`, whether the mistake was found before this call
    /// or is found later.
    pub fn report_to(&mut self, mailbox: Mailbox) {
        self.mailbox = mailbox;
        self.deliver();
    }

    fn deliver(&self) {
        if let (Some(number), Some(mistake)) = (self.mailbox.0, &self.mistake) {
            let mut mistakes = MISTAKES.lock().unwrap_or_else(PoisonError::into_inner);
            mistakes.entry(number).or_insert_with(|| mistake.clone());
        }
    }
}

impl Drop for Build {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let reason = "it panicked as it was built; reading an output gives the panic's message";
            self.mistake.get_or_insert_with(|| reason.to_owned());
            self.deliver();
        }
    }
}

/// Fails the kernel that is being built, for `reason`. Only the first reason is kept, because
/// later ones usually repeat it or follow from it.
pub(in crate::algebra) fn refuse(scope: &Scope, reason: impl Display) {
    if Build::with(scope, |build| build.mistake.is_some()) {
        return;
    }
    let reason = reason.to_string();
    scope.push_error(&reason);
    Build::with(scope, |build| {
        build.mistake = Some(reason);
        build.deliver();
    });
}

/// Carries a kernel's mistake from CubeCL's device thread, which builds kernels, to the caller.
///
/// The mailbox is stored inside the JIT key, but does not affect it: all mailboxes compare equal.
/// The default mailbox is for a caller who does not wait for mistakes.
#[derive(Clone, Copy, Default)]
pub(in crate::algebra) struct Mailbox(Option<NonZeroU64>);

/// The mistakes that their callers have not taken yet, by the number of the mailbox.
static MISTAKES: Mutex<BTreeMap<NonZeroU64, String>> = Mutex::new(BTreeMap::new());

impl Mailbox {
    pub fn open() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Mailbox(NonZeroU64::new(NEXT.fetch_add(1, Relaxed)))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    pub fn take_mistake(self) -> Option<String> {
        let mut mistakes = MISTAKES.lock().unwrap_or_else(PoisonError::into_inner);
        mistakes.remove(&self.0?)
    }
}

// The patterns in `eq` and `hash` stop compiling when a field is added.
impl PartialEq for Mailbox {
    fn eq(&self, other: &Self) -> bool {
        let (Mailbox(_), Mailbox(_)) = (self, other);
        true
    }
}

impl Eq for Mailbox {}

impl Hash for Mailbox {
    fn hash<H: Hasher>(&self, _: &mut H) {
        let Mailbox(_) = self;
    }
}

impl fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mailbox")
    }
}
