//! How each release's headers differ from what we declare. Nothing else may differ.

/// The releases for which the lists are exact.
pub const EXACT: [(u32, u32); 3] = [(1, 17), (2, 1), (2, 6)];

/// What `FABRIC_1.10` adds, as far as every release reports it.
const ADDED_AFTER_2_6: &str =
    "FI_XPU fi_ep_attr.xpu_ctx fi_ops_cntr.export_xpu fi_ops_cq.export_xpu fi_ops_domain.xpu_ctx fi_ops_ep.export_xpu";

/// Constants that came after 2.1.
const ADDED_AFTER_2_1: &str = "
    FI_EFIREWALLADDR FI_FIREWALL_ADDR FI_OPT_FIREWALL_ADDR FI_GET_FD FI_RESCAN FI_SOCKADDR_IP
    FI_TYPE_CQ_WAIT_COND FI_TYPE_WAIT_OBJ";

/// Constants, structs and first appended fields that came between 1.17 and 2.1.
const ADDED_AFTER_1_17: &str = "
    FI_ADDR_UCX FI_AUTH_KEY FI_CLASS_PEER_CNTR FI_CLASS_PROFILE FI_CNTR_EVENTS_BYTES FI_ENOMR FI_EPROTO
    FI_BFLOAT16 FI_FLOAT16 FI_FLOAT8_E4M3 FI_FLOAT8_E5M2 FI_DIFF
    FI_EXACT_DIRECTED_RECV FI_TAGGED_DIRECTED_RECV FI_TAGGED_MULTI_RECV FI_MR_DMABUF FI_MR_SINGLE_USE
    FI_OPT_CUDA_API_PERMITTED FI_OPT_SHARED_MEMORY_PERMITTED
    FI_OPT_INJECT_ATOMIC_SIZE FI_OPT_INJECT_MSG_SIZE FI_OPT_INJECT_RMA_SIZE FI_OPT_INJECT_TAGGED_SIZE
    FI_OPT_MAX_ATOMIC_SIZE FI_OPT_MAX_MSG_SIZE FI_OPT_MAX_RMA_SIZE FI_OPT_MAX_TAGGED_SIZE
    FI_PROGRESS_CONTROL_UNIFIED FI_PROTO_COLL FI_PROTO_CXI_RNR FI_PROTO_LNX FI_PROTO_LPP FI_PROTO_SM2 FI_PROTO_UCX
    FI_TYPE_AV_ATTR FI_TYPE_CNTR_ATTR FI_TYPE_CQ_ATTR FI_TYPE_CQ_ERR_ENTRY FI_TYPE_MR_ATTR
    fi_mr_auth_key fi_mr_dmabuf
    fi_cq_err_entry.src_addr fi_domain_attr.max_ep_auth_key fi_mr_attr.hmem_data fi_ops_av.insert_auth_key";

/// 1.17 has the interface between upstream's own providers in `fi_ext.h`. It has since moved to a
/// header for providers, and we do not declare it.
const PEER_INTERFACE: &str = "
    fi_ops_av_owner fi_ops_av_set_owner fi_ops_cq_owner fi_ops_srx_owner fi_ops_srx_peer fi_ops_transfer_peer
    fi_peer_av fi_peer_av_context fi_peer_av_set fi_peer_av_set_context fi_peer_cq_context fi_peer_domain_context
    fi_peer_eq_context fi_peer_rx_entry fi_peer_srx_context fi_peer_transfer_context
    fid_peer_av fid_peer_av_set fid_peer_cq fid_peer_srx";

/// The differences that the headers of `release` are allowed, as `compare` words them.
pub fn differences_from(release: (u32, u32), is_main: bool) -> Vec<String> {
    let mut allowed = Vec::new();
    let mut allow = |kind: &str, items: &str| {
        allowed.extend(items.split_whitespace().map(|item| format!("{kind} {item}")));
    };
    if is_main {
        // Programs make these attributes themselves, so we read only what every one has.
        allow("missing", "fi_cq_attr.xpu_ctx fi_cntr_attr.xpu_ctx fi_mr_xpu_desc");
        // We only point to these.
        allow("missing", "fi_xpu_attr fid_xpu_cntr fid_xpu_cq fid_xpu_ctx fid_xpu_ep");
        allow("size", "fi_cq_attr fi_cntr_attr");
        return allowed;
    }
    allow("extra", ADDED_AFTER_2_6);
    if release >= (2, 0) {
        allow("extra", "fi_ops_av.lookup2");
    }
    if release >= (2, 5) {
        allow("extra", "fi_domain_attr.max_xpu_ctx_cnt");
    }
    if release < (2, 6) {
        allow("extra", ADDED_AFTER_2_1);
    }
    if release < (2, 1) {
        allow("extra", ADDED_AFTER_1_17);
        allow("missing", PEER_INTERFACE);
        // It was called `data_progress` only.
        allow("field", "fi_domain_attr.progress");
        // It ends in an `fi_mr_attr`, and grew with that.
        allow("field", "fi_mr_modify.attr");
        allow("size", "fi_mr_modify");
    }
    if ((2, 0)..(2, 5)).contains(&release) {
        // ABI 1.9 appended the limits of counters.
        allow("extra", "fi_domain_attr.max_cntr_value");
    }
    allowed
}
