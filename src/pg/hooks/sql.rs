//! SQL: the server's slot functions as they are about to run, and subscription commands.

use std::ffi::{c_char, c_int, c_void};

use pgrx::{pg_sys, pgrx_extern_c_guard};

use crate::sys::{self, Registered};

/// The server calls the first two when it sets up an expression with the function, before it runs that.
pub struct Hooks {
    /// A function that lists, makes, drops or reads logical slots.
    pub before_slot_function: fn(SlotFunction),
    pub before_backup_stop: fn(),
    /// Only on 17 and later, where subscriptions have the `failover` option.
    pub before_subscription_command: fn(&SubscriptionCommand),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlotFunction {
    Create,
    /// pg_logical_slot_get_changes or its binary form, which move the slot.
    GetChanges,
    Other,
}

static HOOKS: Registered<Hooks> = Registered::new();

/// The functions that list, make, drop or read logical slots.
const SLOT_FUNCTIONS: [u32; 11] = [
    pg_sys::F_PG_GET_REPLICATION_SLOTS,
    pg_sys::F_PG_CREATE_LOGICAL_REPLICATION_SLOT,
    pg_sys::F_PG_DROP_REPLICATION_SLOT,
    pg_sys::F_PG_COPY_LOGICAL_REPLICATION_SLOT_NAME_NAME,
    pg_sys::F_PG_COPY_LOGICAL_REPLICATION_SLOT_NAME_NAME_BOOL,
    pg_sys::F_PG_COPY_LOGICAL_REPLICATION_SLOT_NAME_NAME_BOOL_NAME,
    pg_sys::F_PG_LOGICAL_SLOT_GET_CHANGES,
    pg_sys::F_PG_LOGICAL_SLOT_GET_BINARY_CHANGES,
    pg_sys::F_PG_LOGICAL_SLOT_PEEK_CHANGES,
    pg_sys::F_PG_LOGICAL_SLOT_PEEK_BINARY_CHANGES,
    pg_sys::F_PG_REPLICATION_SLOT_ADVANCE,
];

static mut PREVIOUS_ACCESS: pg_sys::object_access_hook_type = None;
static mut PREVIOUS_UTILITY: pg_sys::ProcessUtility_hook_type = None;

/// CREATE SUBSCRIPTION, or ALTER SUBSCRIPTION ... SET, and which options it switches on or off.
pub struct SubscriptionCommand {
    pub creates: bool,
    /// It makes no connection, and comes from a session that is set up as a dump sets it up.
    pub is_restored: bool,
    pub name: Vec<u8>,
    pub two_phase: Option<bool>,
    pub failover: Option<bool>,
}

pub fn install(hooks: Hooks) {
    HOOKS.set(hooks);
    // SAFETY: `set` has checked that this runs once, while preloading.
    unsafe {
        PREVIOUS_ACCESS = (&raw mut pg_sys::object_access_hook).replace(Some(on_access));
        if crate::server::HAS_FAILOVER_FLAG {
            PREVIOUS_UTILITY = (&raw mut pg_sys::ProcessUtility_hook).replace(Some(on_utility));
        }
    }
}

unsafe extern "C-unwind" fn on_access(
    access: pg_sys::ObjectAccessType::Type,
    class: pg_sys::Oid,
    object: pg_sys::Oid,
    part: c_int,
    argument: *mut c_void,
) {
    // SAFETY: the hook before this one, with the server's arguments.
    unsafe {
        PREVIOUS_ACCESS.inspect(|previous| previous(access, class, object, part, argument));
        if access != pg_sys::ObjectAccessType::OAT_FUNCTION_EXECUTE {
            return;
        }
        if object.to_u32() == pg_sys::F_PG_BACKUP_STOP {
            pgrx_extern_c_guard(HOOKS.get().before_backup_stop);
        } else if SLOT_FUNCTIONS.contains(&object.to_u32()) {
            let function = match object.to_u32() {
                pg_sys::F_PG_CREATE_LOGICAL_REPLICATION_SLOT => SlotFunction::Create,
                pg_sys::F_PG_LOGICAL_SLOT_GET_CHANGES | pg_sys::F_PG_LOGICAL_SLOT_GET_BINARY_CHANGES => {
                    SlotFunction::GetChanges
                }
                _ => SlotFunction::Other,
            };
            pgrx_extern_c_guard(|| (HOOKS.get().before_slot_function)(function));
        }
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn on_utility(
    planned: *mut pg_sys::PlannedStmt,
    query: *const c_char,
    read_only_tree: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    destination: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    unsafe extern "C-unwind" {
        fn standard_ProcessUtility(
            planned: *mut pg_sys::PlannedStmt,
            query: *const c_char,
            read_only_tree: bool,
            context: pg_sys::ProcessUtilityContext::Type,
            parameters: pg_sys::ParamListInfo,
            environment: *mut pg_sys::QueryEnvironment,
            destination: *mut pg_sys::DestReceiver,
            completion: *mut pg_sys::QueryCompletion,
        );
    }
    // SAFETY: the server passes a utility statement, which is only read before it is passed on.
    unsafe {
        pgrx_extern_c_guard(|| {
            if let Some(command) = subscription_command((*planned).utilityStmt) {
                (HOOKS.get().before_subscription_command)(&command);
            }
        });
        let next = PREVIOUS_UTILITY.unwrap_or(standard_ProcessUtility);
        next(planned, query, read_only_tree, context, parameters, environment, destination, completion);
    }
}

/// # Safety
/// `statement` is a parse tree.
unsafe fn subscription_command(statement: *mut pg_sys::Node) -> Option<SubscriptionCommand> {
    // SAFETY: the caller's; each cast follows the node's tag.
    unsafe {
        let (creates, name, options) = match (*statement).type_ {
            pg_sys::NodeTag::T_CreateSubscriptionStmt => {
                let create = &*statement.cast::<pg_sys::CreateSubscriptionStmt>();
                (true, create.subname, create.options)
            }
            pg_sys::NodeTag::T_AlterSubscriptionStmt => {
                let alter = &*statement.cast::<pg_sys::AlterSubscriptionStmt>();
                let sets = alter.kind == pg_sys::AlterSubscriptionType::ALTER_SUBSCRIPTION_OPTIONS;
                sets.then_some((false, alter.subname, alter.options))?
            }
            _ => return None,
        };
        // The server's own reading of a boolean, with its own error for anything else.
        let option = |wanted: &[u8]| {
            let mut options = sys::pointers::<pg_sys::DefElem>(options);
            options
                .find(|&option| sys::bytes((*option).defname) == wanted)
                .map(|option| pg_sys::defGetBoolean(option))
        };
        let name = sys::bytes(name).to_vec();
        let is_restored = creates && !pg_sys::check_function_bodies && option(b"connect") == Some(false);
        Some(SubscriptionCommand {
            creates,
            is_restored,
            name,
            two_phase: option(b"two_phase"),
            failover: option(b"failover"),
        })
    }
}
