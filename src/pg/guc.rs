//! Settings. The server writes each value straight into a static, and all take effect on reload.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use pgrx::guc::{GucContext, GucEnum, GucFlags, GucRegistry, GucSetting};
use pgrx::pg_sys::{self, GucContext::PGC_SIGHUP};
use pgrx::pgrx_extern_c_guard;
use slotguard_model::printable;

use crate::sys;

pub struct Label {
    pub name: &'static CStr,
    pub summary: &'static CStr,
    pub description: &'static CStr,
}

/// A string setting that has a grammar, which the server checks before it takes a new value.
pub trait Text {
    const DEFAULT: &'static CStr;
    const HINT: &'static str;

    fn storage() -> &'static TextValue;
    /// The error is the detail of the refusal.
    fn check(value: &str) -> Result<(), String>;

    fn value() -> String {
        // SAFETY: null or the server's C string, which is copied at once.
        unsafe { sys::string(Self::storage().0.load(Ordering::Relaxed)) }
    }
}

/// Where the server keeps the value of a [`Text`] setting. Only the server can write it.
pub struct TextValue(AtomicPtr<c_char>);

impl TextValue {
    pub const fn unset() -> TextValue {
        TextValue(AtomicPtr::new(std::ptr::null_mut()))
    }
}

static ON_ASSIGN: OnceLock<fn()> = OnceLock::new();

/// Has `changed` called just before a boolean or a text setting gets a new value. Only the first call counts.
pub fn on_assign(changed: fn()) {
    ON_ASSIGN.get_or_init(|| changed);
}

unsafe extern "C-unwind" fn assigned<T>(_value: T, _extra: *mut c_void) {
    // An assign hook must not fail: the server may be in the middle of an abort.
    let _ = ON_ASSIGN.get().map(std::panic::catch_unwind);
}

pub fn define_bool(Label { name, summary, description }: Label, value: &'static GucSetting<bool>) {
    let (context, flags) = (GucContext::Sighup, GucFlags::default());
    // SAFETY: the hook lets no panic out.
    unsafe {
        GucRegistry::define_bool_guc_with_hooks(
            name,
            summary,
            description,
            value,
            context,
            flags,
            None,
            Some(assigned),
            None,
        );
    }
}

pub fn define_milliseconds(
    Label { name, summary, description }: Label,
    value: &'static GucSetting<i32>,
    range: std::ops::RangeInclusive<i32>,
) {
    GucRegistry::define_int_guc(
        name,
        summary,
        description,
        value,
        *range.start(),
        *range.end(),
        GucContext::Sighup,
        GucFlags::UNIT_MS,
    );
}

/// `T` is [`Switch`], or derives pgrx's `PostgresGucEnum`.
pub fn define_choice<T: GucEnum>(Label { name, summary, description }: Label, value: &'static GucSetting<T>) {
    GucRegistry::define_enum_guc(name, summary, description, value, GucContext::Sighup, GucFlags::default());
}

/// auto, on or off. Like huge_pages, it accepts the other spellings of a boolean and shows them as on or
/// off, which pgrx's derive cannot express.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    Auto,
    On,
    Off,
}

impl Switch {
    const fn spelt(self, word: &'static CStr, hidden: bool) -> pg_sys::config_enum_entry {
        pg_sys::config_enum_entry { name: word.as_ptr(), val: self as c_int, hidden }
    }
}

// SAFETY: the table is static and ends in a null name, and each value in it is an ordinal.
unsafe impl GucEnum for Switch {
    const CONFIG_ENUM_ENTRY: *const pg_sys::config_enum_entry = [
        Switch::Auto.spelt(c"auto", false),
        Switch::On.spelt(c"on", false),
        Switch::Off.spelt(c"off", false),
        Switch::On.spelt(c"true", true),
        Switch::Off.spelt(c"false", true),
        Switch::On.spelt(c"yes", true),
        Switch::Off.spelt(c"no", true),
        Switch::On.spelt(c"1", true),
        Switch::Off.spelt(c"0", true),
        pg_sys::config_enum_entry { name: std::ptr::null(), val: 0, hidden: false },
    ]
    .as_ptr();

    fn from_ordinal(ordinal: i32) -> Switch {
        [Switch::Auto, Switch::On, Switch::Off][ordinal as usize]
    }

    fn to_ordinal(&self) -> i32 {
        *self as i32
    }
}

pub fn define_text<T: Text>(label: Label) {
    unsafe extern "C-unwind" fn check<T: Text>(
        value: *mut *mut c_char,
        _: *mut *mut c_void,
        _: pg_sys::GucSource::Type,
    ) -> bool {
        // SAFETY: the server passes a pointer to a C string, and reads the two globals when this fails.
        // Like GUC_check_errdetail, this puts their text into ErrorContext, which is reset after use.
        unsafe {
            pgrx_extern_c_guard(|| {
                let Err(detail) = T::check(&sys::string(*value)) else { return true };
                let keep = |text: &str| {
                    pg_sys::MemoryContextStrdup(pg_sys::ErrorContext, sys::c_string(text).as_ptr())
                };
                pg_sys::GUC_check_errdetail_string = keep(&printable(detail.as_bytes()));
                pg_sys::GUC_check_errhint_string = keep(T::HINT);
                false
            })
        }
    }
    let (name, summary, description) =
        (label.name.as_ptr(), label.summary.as_ptr(), label.description.as_ptr());
    let (storage, default, list) =
        (T::storage().0.as_ptr(), T::DEFAULT.as_ptr(), pg_sys::GUC_LIST_INPUT as c_int);
    // SAFETY: the strings and the storage are static.
    unsafe {
        pg_sys::DefineCustomStringVariable(
            name,
            summary,
            description,
            storage,
            default,
            PGC_SIGHUP,
            list,
            Some(check::<T>),
            Some(assigned),
            None,
        );
    }
}

/// Makes a misspelt name under `prefix` an error.
pub fn reserve_prefix(prefix: &CStr) {
    // SAFETY: a C string, which is copied.
    unsafe { pg_sys::MarkGUCPrefixReserved(prefix.as_ptr()) };
}

/// Gives this process alone a value that otherwise takes a reload.
#[cfg(feature = "pg_test")]
pub fn set_here(name: &CStr, value: &CStr) {
    // SAFETY: C strings, which are copied.
    unsafe {
        pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), PGC_SIGHUP, pg_sys::GucSource::PGC_S_SESSION)
    };
}
