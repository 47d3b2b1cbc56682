/*
 * The server's macros that Rust needs, as functions. sys.rs declares them.
 */
#include "postgres.h"

#include <signal.h>
#include <sys/socket.h>

#include "common/controldata_utils.h"
#include "libpq/libpq.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "replication/logical.h"
#include "replication/snapbuild.h"
#include "replication/walreceiver.h"
#include "storage/lock.h"
#include "storage/lwlock.h"
#include "storage/spin.h"
#include "tcop/tcopprot.h"
#include "utils/guc_tables.h"
#include "utils/relmapper.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

/* The file of a catalog whose row in pg_class names none. */
Oid
slotguard_mapped_file(Oid relation, bool is_shared)
{
#if PG_VERSION_NUM >= 160000
	return RelationMapOidToFilenumber(relation, is_shared);
#else
	return RelationMapOidToFilenode(relation, is_shared);
#endif
}

/* For a background worker. SIGTERM either ends it at the next check for interrupts, or only sets a flag. */
void
slotguard_accept_signals(bool dies_at_once)
{
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, dies_at_once ? die : SignalHandlerForShutdownRequest);
	BackgroundWorkerUnblockSignals();
}

void
slotguard_spin_acquire(slock_t *lock)
{
	SpinLockAcquire(lock);
}

void
slotguard_spin_release(slock_t *lock)
{
	SpinLockRelease(lock);
}

LWLock *
slotguard_slot_allocation_lock(void)
{
	return ReplicationSlotAllocationLock;
}

LWLock *
slotguard_slot_control_lock(void)
{
	return ReplicationSlotControlLock;
}

/* The server's SIGALRM handler sets the latch, and nothing more is wanted. */
static void
do_nothing(void)
{
}

/* Sets this process's latch after a while. */
void
slotguard_wake_after(int milliseconds)
{
	static int	timeout = -1;

	if (timeout < 0)
	{
		/* The server uses no timeouts in the walreceiver. */
		if (MyBackendType == B_WAL_RECEIVER)
			InitializeTimeouts();
		timeout = RegisterTimeout(USER_TIMEOUT, do_nothing);
	}
	enable_timeout_after(timeout, milliseconds);
}

/*
 * Runs in the SIGALRM handler. The FATAL must not go to the client, or the process would wait for a
 * client that does not read. One that is already waiting so, to send an error, takes no signal
 * until its write has failed.
 */
static void
hang_up(void)
{
	whereToSendOutput = DestNone;
	kill(MyProcPid, SIGTERM);
	shutdown(MyProcPort->sock, SHUT_WR);
}

static int	hang_up_timeout = -1;

/* Ends this process, which must have a client, after a while, unless that is under way. */
void
slotguard_hang_up_after(int milliseconds)
{
	if (hang_up_timeout < 0)
		hang_up_timeout = RegisterTimeout(USER_TIMEOUT, hang_up);
	if (!get_timeout_active(hang_up_timeout))
		enable_timeout_after(hang_up_timeout, milliseconds);
}

void
slotguard_cancel_hang_up(void)
{
	if (hang_up_timeout >= 0)
		disable_timeout(hang_up_timeout, false);
}

/* Each signal wakes the process, and under log_lock_waits it then logs that it still waits. So the pauses grow. */
#define SHORTEST_LOOK_MS 20
#define LONGEST_LOOK_MS 10000

static bool (*in_lock_wait) (void);
static int	look_timeout = -1;
static int	look_after_ms;

/* No error may leave a signal handler. The process meets a broken connection again when it next uses it. */
static bool
run_in_lock_wait(void)
{
	MemoryContext context = CurrentMemoryContext;
	uint32		holdoff = InterruptHoldoffCount;
	uint32		cancel_holdoff = QueryCancelHoldoffCount;
	volatile bool has_more = false;

	PG_TRY();
	{
		has_more = in_lock_wait();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		FlushErrorState();
		LWLockReleaseAll();
		InterruptHoldoffCount = holdoff;
		QueryCancelHoldoffCount = cancel_holdoff;
	}
	PG_END_TRY();
	return has_more;
}

/*
 * Runs in the SIGALRM handler. While a process reports a wait for a heavyweight lock, it is within WaitEventSetWait, and so
 * holds no LWLock and is not in malloc or libpq. The deadlock check used to run from this handler on the same ground.
 */
static void
look_for_lock_wait(void)
{
	uint32		event = *my_wait_event_info;
	int			saved_errno = errno;
	bool		is_waiting = (event & 0xFF000000U) == PG_WAIT_LOCK;

	look_after_ms = is_waiting ? Min(look_after_ms * 3 / 2, LONGEST_LOOK_MS) : SHORTEST_LOOK_MS;
	if (!is_waiting || run_in_lock_wait())
		enable_timeout_after(look_timeout, look_after_ms);
	*my_wait_event_info = event;
	errno = saved_errno;
}

/* Has `work` called now and then while this process waits for a heavyweight lock, until it returns false. NULL ends that. */
void
slotguard_during_lock_waits(bool (*work) (void))
{
	if (look_timeout < 0)
		look_timeout = RegisterTimeout(USER_TIMEOUT, look_for_lock_wait);
	if (work == NULL && get_timeout_active(look_timeout))
		disable_timeout(look_timeout, false);
	else if (work != NULL && !get_timeout_active(look_timeout))
	{
		in_lock_wait = work;
		look_after_ms = SHORTEST_LOOK_MS;
		enable_timeout_after(look_timeout, look_after_ms);
	}
}

/* Gives one of the server's integer settings another check hook. Returns the one that it had. */
GucIntCheckHook
slotguard_swap_check_hook(int *variable, GucIntCheckHook hook)
{
#if PG_VERSION_NUM >= 160000
	int			count;
	struct config_generic **all = get_guc_variables(&count);
#else
	int			count = GetNumConfigOptions();
	struct config_generic **all = get_guc_variables();
#endif

	for (int i = 0; i < count; i++)
	{
#if PG_VERSION_NUM >= 190000
		struct config_int *setting = &all[i]->_int;
#else
		struct config_int *setting = (struct config_int *) all[i];
#endif

		if (all[i]->vartype == PGC_INT && setting->variable == variable)
		{
			GucIntCheckHook before = setting->check_hook;

			setting->check_hook = hook;
			return before;
		}
	}
	return NULL;
}

/* Whether another process is waiting for a heavyweight lock that this one holds. */
bool
slotguard_blocks_others(void)
{
	LockData   *all = GetLockStatusData();
	LockInstanceData *end = all->locks + all->nelements;

	for (LockInstanceData *waiter = all->locks; waiter < end; waiter++)
	{
		if (waiter->waitLockMode == NoLock)
			continue;
		for (LockInstanceData *holder = all->locks; holder < end; holder++)
			if (holder->pid == MyProcPid && memcmp(&holder->locktag, &waiter->locktag, sizeof(LOCKTAG)) == 0 &&
				(holder->holdMask & GetLockTagsMethodTable(&waiter->locktag)->conflictTab[waiter->waitLockMode]))
				return true;
	}
	return false;
}

/* Returns the port that the walreceiver streams from, and copies the host. Zero if it does not stream. */
int
slotguard_sender(char *host, size_t size)
{
	int			port;

	SpinLockAcquire(&WalRcv->mutex);
	port = WalRcv->walRcvState == WALRCV_STREAMING ? WalRcv->sender_port : 0;
	snprintf(host, size, "%s", WalRcv->sender_host);
	SpinLockRelease(&WalRcv->mutex);
	return port;
}

bool
slotguard_receiver_is_stopping(void)
{
	bool		is_stopping;

	SpinLockAcquire(&WalRcv->mutex);
	is_stopping = WalRcv->walRcvState == WALRCV_STOPPING;
	SpinLockRelease(&WalRcv->mutex);
	return is_stopping;
}

/* The database that this process's client has connected to, with no look at the catalog. */
const char *
slotguard_client_database(void)
{
	return MyProcPort ? MyProcPort->database_name : NULL;
}

/* Gives a context that has decoded nothing yet another start, as StartupDecodingContext would have. */
void
slotguard_start_decoding_at(LogicalDecodingContext *context, XLogRecPtr start, XLogRecPtr two_phase_at)
{
	MemoryContext before = MemoryContextSwitchTo(context->context);
	SnapBuild  *old = context->snapshot_builder;

	context->snapshot_builder = AllocateSnapshotBuilder(context->reorder, InvalidTransactionId, start, false,
#if PG_VERSION_NUM >= 170000
														false,
#endif
														two_phase_at);
	FreeSnapshotBuilder(old);
	MemoryContextSwitchTo(before);
}

/* Whether pg_control says that the server was last in archive recovery, and the newest timeline that it names. */
bool
slotguard_last_run(TimeLineID *timeline, XLogRecPtr *replayed)
{
	bool		is_sound;
	ControlFileData *control = get_controlfile(DataDir, &is_sound);
	bool		was_in_recovery = control->state == DB_IN_ARCHIVE_RECOVERY || control->state == DB_SHUTDOWNED_IN_RECOVERY;

	*timeline = Max(control->checkPointCopy.ThisTimeLineID, control->minRecoveryPointTLI);
	*replayed = control->minRecoveryPoint;
	pfree(control);
	return was_in_recovery;
}

/* Whether pg_control says that a primary has shut down cleanly, and its last checkpoint. */
bool
slotguard_last_shutdown(XLogRecPtr *checkpoint, TransactionId *next_xid)
{
	bool		is_sound;
	ControlFileData *control = get_controlfile(DataDir, &is_sound);
	bool		is_shut_down = is_sound && control->state == DB_SHUTDOWNED;

	*checkpoint = control->checkPoint;
	*next_xid = XidFromFullTransactionId(control->checkPointCopy.nextXid);
	pfree(control);
	return is_shut_down;
}

/* The first full xid that was free at the checkpoint which recovery begins with. pg_control has that once redo is due. */
uint64
slotguard_checkpoint_next_xid(void)
{
	bool		is_sound;
	ControlFileData *control = get_controlfile(DataDir, &is_sound);
	uint64		next = U64FromFullTransactionId(control->checkPointCopy.nextXid);

	pfree(control);
	if (!is_sound)
		elog(ERROR, "the checksum of pg_control is wrong");
	return next;
}

/* Sets the fields of the report that the server is building. NULL leaves a field as it is. */
void
slotguard_set_report(int code, const char *message, const char *detail, const char *detail_log, const char *hint)
{
	errcode(code);
	errmsg_internal("%s", message);
	if (detail)
		errdetail_internal("%s", detail);
	if (detail_log)
		errdetail_log("%s", detail_log);
	if (hint)
		errhint("%s", hint);
}

/* ereport(), with the caller's place in the source. */
void
slotguard_report(int level, int code, const char *message, const char *detail, const char *hint,
				 const char *file, int line)
{
	if (errstart(level, NULL))
	{
		slotguard_set_report(code, message, detail, NULL, hint);
		errfinish(file, line, "slotguard");
	}
}
