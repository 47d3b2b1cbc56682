//! Sorts the records of an old timeline for `lost_transactions()`. The model parses their data.

use std::mem::offset_of;

use pgrx::pg_sys::{self, FormData_pg_class, RmgrIds};
use slotguard_model::lost::record::{self, Class, ClassLayout, File, Record, layout};
use slotguard_model::lost::tail;
use slotguard_model::{Timeline, Xid};

use crate::sys::*;
use crate::wal_event::WalRecord;

pub(crate) const CLASS_LAYOUT: ClassLayout = ClassLayout {
    kind_at: offset_of!(FormData_pg_class, relkind),
    rewrites_at: offset_of!(FormData_pg_class, relrewrite),
};

const _: () = {
    assert!(layout::HAS_DATABASE == pg_sys::XACT_XINFO_HAS_DBINFO);
    assert!(layout::HAS_SUBTRANSACTIONS == pg_sys::XACT_XINFO_HAS_SUBXACTS);
    #[cfg(feature = "pg15")]
    assert!(layout::HAS_FILES == pg_sys::XACT_XINFO_HAS_RELFILENODES);
    #[cfg(feature = "since-16")]
    assert!(layout::HAS_FILES == pg_sys::XACT_XINFO_HAS_RELFILELOCATORS);
    assert!(layout::HAS_INVALIDATIONS == pg_sys::XACT_XINFO_HAS_INVALS);
    assert!(layout::HAS_PREPARED_XID == pg_sys::XACT_XINFO_HAS_TWOPHASE);
    assert!(layout::HAS_STATISTICS == pg_sys::XACT_XINFO_HAS_DROPPED_STATS);
    assert!(layout::INVALIDATION_SIZE == size_of::<pg_sys::SharedInvalidationMessage>());
    assert!(layout::RELCACHE_INVALIDATION as i32 == pg_sys::SHAREDINVALRELCACHE_ID);
    assert!(layout::INVALIDATED_RELATION_AT == offset_of!(pg_sys::SharedInvalRelcacheMsg, relId));
    assert!(layout::TRUNCATED_RELATIONS_AT == TRUNCATED_RELATIONS_AT);
    assert!(layout::CLASS_NAME_AT == offset_of!(FormData_pg_class, relname));
    assert!(layout::CLASS_NAMESPACE_AT == offset_of!(FormData_pg_class, relnamespace));
    assert!(layout::CLASS_FILE_AT == offset_of!(FormData_pg_class, relfilenode));
    assert!(tail::PAGE_TIMELINE_AT == offset_of!(pg_sys::XLogPageHeaderData, xlp_tli));
    assert!(tail::PAGE_ADDRESS_AT == offset_of!(pg_sys::XLogPageHeaderData, xlp_pageaddr));
    assert!(tail::RECORD_LINK_AT == offset_of!(pg_sys::XLogRecord, xl_prev));
    assert!(tail::RECORD_MANAGER_AT == offset_of!(pg_sys::XLogRecord, xl_rmid));
    assert!(tail::TRANSACTION_MANAGER as u32 == RmgrIds::RM_XACT_ID);
    assert!(tail::RECORD_HEADER_SIZE == size_of::<pg_sys::XLogRecord>());
    assert!(tail::SHORT_DATA_ID as u32 == pg_sys::XLR_BLOCK_ID_DATA_SHORT);
    assert!(tail::LONG_DATA_ID as u32 == pg_sys::XLR_BLOCK_ID_DATA_LONG);
    assert!(tail::ORIGIN_ID as u32 == pg_sys::XLR_BLOCK_ID_ORIGIN);
    assert!(tail::TOP_XID_ID as u32 == pg_sys::XLR_BLOCK_ID_TOPLEVEL_XID);
    assert!(tail::RECORD_ALIGNMENT == pg_sys::MAXIMUM_ALIGNOF as usize);
};

impl<'a> WalRecord<'a> {
    pub fn xid(&self) -> Xid {
        self.xid
    }

    /// The file in which this record inserts, updates or deletes rows.
    #[inline(always)]
    pub fn changed_file(&self) -> Option<File> {
        match (self.manager, self.info & XLOG_HEAP_OPMASK) {
            (
                RmgrIds::RM_HEAP_ID,
                XLOG_HEAP_INSERT | XLOG_HEAP_DELETE | XLOG_HEAP_UPDATE | XLOG_HEAP_HOT_UPDATE,
            )
            | (RmgrIds::RM_HEAP2_ID, XLOG_HEAP2_MULTI_INSERT) => self.whole_file_of_block(0),
            _ => None,
        }
    }

    /// None if the record is not what its kind says.
    #[inline]
    pub fn lost_event(&self) -> Option<Record<'a>> {
        let end = || self.transaction_end();
        let checkpoint = |at, next| Some(Record::Checkpoint { timeline: Timeline(self.u32_at(at)?), next });
        match (self.manager, self.info) {
            (RmgrIds::RM_HEAP_ID, XLOG_HEAP_TRUNCATE) => Record::truncate(self.data),
            (RmgrIds::RM_XACT_ID, info) => match info & pg_sys::XLOG_XACT_OPMASK {
                pg_sys::XLOG_XACT_COMMIT | pg_sys::XLOG_XACT_COMMIT_PREPARED => end().map(Record::Commit),
                pg_sys::XLOG_XACT_ABORT | pg_sys::XLOG_XACT_ABORT_PREPARED => end().map(Record::Abort),
                pg_sys::XLOG_XACT_INVALIDATIONS => Record::invalidations(self.data),
                _ => Some(Record::Other),
            },
            (RmgrIds::RM_SMGR_ID, XLOG_SMGR_CREATE)
                if self.u32_at(CREATED_FORK_AT)? == pg_sys::ForkNumber::MAIN_FORKNUM as u32 =>
            {
                File::parse(self.data).map(Record::Created)
            }
            (RmgrIds::RM_STANDBY_ID, pg_sys::XLOG_RUNNING_XACTS) => {
                let next = Xid(self.u32_at(offset_of!(pg_sys::xl_running_xacts, nextXid))?);
                Some(Record::Running { oldest: self.oldest_running()?, next })
            }
            (RmgrIds::RM_XLOG_ID, pg_sys::XLOG_CHECKPOINT_SHUTDOWN) => {
                let next = self.data.get(offset_of!(pg_sys::CheckPoint, nextXid)..)?.first_chunk()?;
                let next = Xid(u64::from_ne_bytes(*next) as u32);
                checkpoint(offset_of!(pg_sys::CheckPoint, ThisTimeLineID), Some(next))
            }
            (RmgrIds::RM_XLOG_ID, pg_sys::XLOG_CHECKPOINT_ONLINE) => {
                checkpoint(offset_of!(pg_sys::CheckPoint, ThisTimeLineID), None)
            }
            (RmgrIds::RM_XLOG_ID, pg_sys::XLOG_END_OF_RECOVERY) => {
                checkpoint(offset_of!(pg_sys::xl_end_of_recovery, ThisTimeLineID), None)
            }
            _ => Some(Record::Other),
        }
    }

    /// The row that this record inserts, read as if it were of pg_class. A record that has an image of the page has the row
    /// only there.
    pub fn inserted_class(&self) -> Option<Class> {
        if (self.manager, self.info & XLOG_HEAP_OPMASK) != (RmgrIds::RM_HEAP_ID, XLOG_HEAP_INSERT) {
            return None;
        }
        let block = self.block(0)?;
        if block.has_data {
            // SAFETY: the decoded record owns that many bytes.
            let data = unsafe { std::slice::from_raw_parts(block.data.cast(), block.data_len.into()) };
            return Class::parse(record::columns_in_record(data)?, CLASS_LAYOUT);
        }
        // The server takes the hole's place on trust, and so the length of an image that is not compressed.
        let fits = |a: u16, b: u16| u32::from(a) + u32::from(b) <= pg_sys::BLCKSZ;
        let is_compressed =
            u32::from(block.bimg_info) & !(pg_sys::BKPIMAGE_HAS_HOLE | pg_sys::BKPIMAGE_APPLY) != 0;
        if !block.has_image
            || !fits(block.hole_offset, block.hole_length)
            || !(is_compressed || fits(block.bimg_len, block.hole_length))
        {
            return None;
        }
        let mut page = vec![0u8; pg_sys::BLCKSZ as usize];
        // SAFETY: the reader stands on this record, `page` holds a block, and the image has been checked to fit.
        let is_restored = unsafe { pg_sys::RestoreBlockImage(self.reader, 0, page.as_mut_ptr().cast()) };
        Class::parse(record::columns_in_page(self.data, &page).filter(|_| is_restored)?, CLASS_LAYOUT)
    }

    /// Tells two records at one position apart.
    pub fn checksum(&self) -> u32 {
        // SAFETY: the record is live during `'a`.
        unsafe { (*self.decoded).header.xl_crc }
    }
}

/// The two bytes that each page of this major's WAL begins with.
pub const PAGE_MAGIC: u16 = pg_sys::XLOG_PAGE_MAGIC as u16;
