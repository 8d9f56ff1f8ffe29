/* Prints a value of every type, for comparing two libraries. The first line is the version. */
#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stdio.h>

static void values(enum fi_type type, int first, int last)
{
	for (int value = first; value <= last; value++)
		puts(fi_tostr(&value, type));
	puts(fi_tostr(&(int){ 999 }, type));
}

int main(void)
{
	struct sockaddr_in address = { AF_INET, htons(7471), { htonl(0x0a010203) }, { 0 } };
	struct fi_info *info = fi_allocinfo();
	char room[64];
	puts(fi_tostr(info, FI_TYPE_VERSION));
	puts(fi_tostr(info, FI_TYPE_INFO));

	info->caps = info->tx_attr->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_SEND | FI_MULTI_RECV | FI_FENCE | FI_LOCAL_COMM | FI_SOURCE;
	info->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV;
	info->addr_format = FI_SOCKADDR_IN;
	info->src_addr = &address;
	info->src_addrlen = sizeof address;
	info->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | FI_CLAIM | FI_DISCARD;
	info->rx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_RAW | FI_ORDER_ATOMIC_WAW;
	info->tx_attr->tclass = FI_TC_BULK_DATA;
	*info->ep_attr = (struct fi_ep_attr){ .type = FI_EP_RDM, .protocol = FI_PROTO_XNET, .mem_tag_format = 0xaa, .rx_ctx_cnt = FI_SHARED_CONTEXT };
	info->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_PROV_KEY;
	info->domain_attr->threading = FI_THREAD_DOMAIN;
	info->fabric_attr->api_version = FI_VERSION(1, 17);
	puts(fi_tostr(info, FI_TYPE_INFO));
	puts(fi_tostr(info->tx_attr, FI_TYPE_TX_ATTR));
	puts(fi_tostr_r(room, sizeof room, &info->ep_attr->protocol, FI_TYPE_PROTOCOL));
	puts(fi_tostr(&(uint64_t){ FI_RECV | FI_TAGGED | FI_RMA | FI_MULTI_RECV | FI_REMOTE_CQ_DATA }, FI_TYPE_CQ_EVENT_FLAGS));
	puts(fi_tostr(&(struct fi_av_attr){ .type = FI_AV_MAP, .count = 3, .name = "peers", .flags = FI_SYMMETRIC }, FI_TYPE_AV_ATTR));
	puts(fi_tostr(&(struct fi_cq_attr){ .size = 9, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD }, FI_TYPE_CQ_ATTR));
	puts(fi_tostr(&(struct fi_cntr_attr){ .wait_obj = FI_WAIT_YIELD }, FI_TYPE_CNTR_ATTR));
	puts(fi_tostr(&(struct fi_mr_attr){ .access = FI_SEND | FI_RECV | FI_REMOTE_READ, .requested_key = 31 }, FI_TYPE_MR_ATTR));
	puts(fi_tostr(&(struct fi_cq_err_entry){ .len = 5, .tag = 255, .err = 61, .prov_errno = 61 }, FI_TYPE_CQ_ERR_ENTRY));
	values(FI_TYPE_EP_TYPE, 0, FI_EP_RDM);
	values(FI_TYPE_ADDR_FORMAT, 0, FI_SOCKADDR_IB);
	values(FI_TYPE_PROGRESS, 0, FI_PROGRESS_CONTROL_UNIFIED);
	values(FI_TYPE_AV_TYPE, 0, FI_AV_TABLE);
	values(FI_TYPE_ATOMIC_TYPE, 0, FI_UINT128);
	values(FI_TYPE_ATOMIC_OP, 0, FI_MSWAP);
	values(FI_TYPE_EQ_EVENT, 0, FI_JOIN_COMPLETE);
	values(FI_TYPE_OP_TYPE, 0, 10);
	values(FI_TYPE_COLLECTIVE_OP, 0, FI_GATHER);
	values(FI_TYPE_HMEM_IFACE, 0, FI_HMEM_SYNAPSEAI);
	values(FI_TYPE_CQ_FORMAT, 0, FI_CQ_FORMAT_TAGGED);
	values(FI_TYPE_LOG_LEVEL, 0, 3);
	values(FI_TYPE_LOG_SUBSYS, 0, 9);
	info->src_addr = NULL;
	fi_freeinfo(info);
}
