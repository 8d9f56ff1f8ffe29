//! The names of the values that exist only in C, each list in the order of their numbers.

pub(crate) const CQ_FORMATS: [&str; 5] =
    ["FI_CQ_FORMAT_UNSPEC", "FI_CQ_FORMAT_CONTEXT", "FI_CQ_FORMAT_MSG", "FI_CQ_FORMAT_DATA", "FI_CQ_FORMAT_TAGGED"];

pub(super) const EVENTS: &str = "NOTIFY CONNREQ CONNECTED SHUTDOWN MR_COMPLETE AV_COMPLETE JOIN_COMPLETE";
pub(super) const OP_TYPES: &str =
    "RECV SEND TRECV TSEND READ WRITE ATOMIC FETCH_ATOMIC COMPARE_ATOMIC CNTR_SET CNTR_ADD";
pub(super) const COLLECTIVES: &str =
    "BARRIER BROADCAST ALLTOALL ALLREDUCE ALLGATHER REDUCE_SCATTER REDUCE SCATTER GATHER";
const MEMORY_KINDS: &str = "SYSTEM CUDA ROCR ZE NEURON SYNAPSEAI";
const CLASSES: &str =
    "UNSPEC FABRIC DOMAIN EP SEP RX_CTX SRX_CTX TX_CTX STX_CTX PEP INTERFACE AV MR EQ CQ CNTR WAIT POLL CONNREQ";
const COMMANDS: &str = "GETFIDFLAG SETFIDFLAG GETOPSFLAG SETOPSFLAG ALIAS GETWAIT ENABLE BACKLOG GET_RAW_MR MAP_RAW_MR \
    UNMAP_KEY QUEUE_WORK CANCEL_WORK FLUSH_WORK REFRESH DUP GETWAITOBJ GET_VAL SET_VAL EXPORT_FID GET_FD \
    GET_MR_XPU_DESC";

pub(super) const UNKNOWN: &str = "Unknown";

pub(super) fn find(prefix: &str, names: &str, number: usize) -> Option<String> {
    names.split_whitespace().nth(number).map(|name| format!("{prefix}{name}"))
}

pub(crate) fn class_name(class: usize) -> String {
    find("FI_CLASS_", CLASSES, class).unwrap_or_else(|| format!("class {class}"))
}

pub(crate) fn command_name(command: i32) -> String {
    find("FI_", COMMANDS, command as usize).unwrap_or_else(|| command.to_string())
}

pub(crate) fn hmem_name(iface: u32) -> String {
    find("FI_HMEM_", MEMORY_KINDS, iface as usize).unwrap_or_else(|| UNKNOWN.to_owned())
}

pub(super) fn cq_format_name(format: u32) -> &'static str {
    CQ_FORMATS.get(format as usize).unwrap_or(&UNKNOWN)
}
