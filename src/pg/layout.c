/*
 * Checks that the running server lays out the structs that slotguard writes as the headers do that it was built with.
 *
 * The server's check of a library compares only the major. A vendor's fork or a later minor may have moved a field, and
 * a write to the old place would corrupt memory. The server has no table of its layouts. So we hand a dummy to a
 * function of the server, and see which bytes that takes for which field. A field that has been added or removed moves all
 * later ones, so each probe uses one of the last, or a later entry of an array.
 */
#include "postgres.h"

#include "access/xlog_internal.h"
#include "access/xlogreader.h"
#include "replication/logical.h"
#include "replication/message.h"
#include "replication/slot.h"
#include "replication/walreceiver.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "utils/fmgroids.h"
#include "utils/fmgrprotos.h"
#include "utils/fmgrtab.h"

/* A dummy has this much room, so that a server whose struct is larger stays within it. */
#define ROOM 4

/* The server divides by its size of a slot, and reads none. */
static bool
slot_matches(void)
{
	static ReplicationSlot slots[64];
	ReplicationSlotCtlData *real = ReplicationSlotCtl;
	int			limit = max_replication_slots;
	int			index;

	ReplicationSlotCtl = (ReplicationSlotCtlData *) slots;
	/* A server with assertions wants the entry within the array, also if its own entries are smaller. */
	max_replication_slots = ROOM * lengthof(slots);
	index = ReplicationSlotIndex(&slots[lengthof(slots) - 1]);
	ReplicationSlotCtl = real;
	max_replication_slots = limit;
	return index == lengthof(slots) - 1;
}

/* The server sets needreload in each entry that has a pid. It takes their spinlocks, wherever it has those. */
static bool
walsender_matches(void)
{
	WalSndCtlData *real = WalSndCtl;
	WalSndCtlData *dummy = palloc0(ROOM * (sizeof(WalSndCtlData) + 2 * sizeof(WalSnd)));
	int			limit = max_wal_senders;
	bool		matches;

	/* Its first byte is zero, as a free spinlock is. */
	dummy->walsnds[1].pid = 0x100;
	WalSndCtl = dummy;
	max_wal_senders = 2;
	WalSndRqstFileReload();
	WalSndCtl = real;
	max_wal_senders = limit;
	matches = dummy->walsnds[1].needreload;
	pfree(dummy);
	return matches;
}

static bool
walreceiver_matches(void)
{
	WalRcvData *real = WalRcv;
	WalRcvData	dummy[ROOM] = {0};
	XLogRecPtr	written;

	pg_atomic_init_u64(&dummy->writtenUpto, PG_UINT64_MAX);
	WalRcv = dummy;
	written = GetWalRcvWriteRecPtr();
	WalRcv = real;
	return written == PG_UINT64_MAX;
}

static XLogRecPtr seen_position;

static void
note_position(LogicalDecodingContext *context, XLogRecPtr position, TransactionId xid, bool flag)
{
	seen_position = position;
}

static bool
decoding_context_matches(void)
{
	LogicalDecodingContext context[ROOM] = {0};
	char	   *flags = (char *) &context->streaming;

	/* At first only the callback is set, as the server would jump to any other value that it took for that. */
	seen_position = 1;
	context->update_progress = note_position;
	OutputPluginUpdateProgress(context, false);
	if (seen_position != 0)
		return false;

	context->write_location = PG_UINT64_MAX;
	OutputPluginUpdateProgress(context, false);
	if (seen_position != PG_UINT64_MAX)
		return false;

	/* A flag can be added in the padding before write_location. The server clears prepared_write, the last flag. */
	memset(flags, true, (char *) &context->write_location - flags);
	context->write = note_position;
	OutputPluginWrite(context, false);
	return !context->prepared_write;
}

/* The server clears the first byte of errormsg_buf, wherever that pointer is, and the flag errormsg_deferred. */
static bool
wal_reader_matches(void)
{
	uint16		text = 0;
	char	   *words[ROOM * sizeof(XLogReaderState) / sizeof(char *)];

	/* The flag shares its place with the first byte of a pointer, which is not zero in an odd address. */
	for (int i = 0; i < lengthof(words); i++)
		words[i] = (char *) &text + 1;
	XLogReaderResetError((XLogReaderState *) words);
	return words[offsetof(XLogReaderState, errormsg_deferred) / sizeof(char *)] != (char *) &text + 1;
}

/* Returns the name of a struct that differs, or NULL. */
const char *
slotguard_differing_struct(void)
{
	const RmgrData *manager = &RmgrTable[RM_LOGICALMSG_ID];
	const FmgrBuiltin *builtin = &fmgr_builtins[fmgr_builtin_oid_index[F_INT4PL]];

	if (!slot_matches())
		return "ReplicationSlot";
	if (!walsender_matches())
		return "WalSnd";
	if (!walreceiver_matches())
		return "WalRcvData";
	/* In an array, an entry of another size is looked for in the wrong place. */
	if (manager->rm_identify != logicalmsg_identify)
		return "RmgrData";
	if (builtin->func != int4pl)
		return "FmgrBuiltin";
	if (!decoding_context_matches())
		return "LogicalDecodingContext";
	if (!wal_reader_matches())
		return "XLogReaderState";
	return NULL;
}
