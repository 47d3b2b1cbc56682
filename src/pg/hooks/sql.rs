//! Subscription commands, as they are about to run.

use std::ffi::c_char;

use pgrx::{pg_sys, pgrx_extern_c_guard};

use crate::sys::{self, Registered};

pub struct Hooks {
    /// Only on 17 and later, where subscriptions have the `failover` option.
    pub before_subscription_command: fn(&SubscriptionCommand),
}

static HOOKS: Registered<Hooks> = Registered::new();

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
        if crate::server::HAS_FAILOVER_FLAG {
            PREVIOUS_UTILITY = (&raw mut pg_sys::ProcessUtility_hook).replace(Some(on_utility));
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
