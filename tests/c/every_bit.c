/* Sets each of the 64 bits in turn on every call that takes flags. Each is accepted, or named. */
#include "rig.h"

static int calls;
static uint64_t bytes[4], result[4];
static struct fi_context2 context;

/* Whether the refusal rejects this bit: by its number, or by a name that libfabric gives it. */
static int names(int bit)
{
	uint64_t flag = 1ull << bit;
	char text[4096], number[32];
	snprintf(text, sizeof text, "%s", rfabric_last_error());
	for (char *list; (list = strstr(text, "accepted:"));)
		memset(list, ' ', strcspn(list, "\n"));
	snprintf(number, sizeof number, "bit %d (", bit);
	if (strstr(text, number))
		return 1;
#define NAME(flag) { #flag, flag }
	static const struct { const char *name; uint64_t flag; } known[] = {
		NAME(FI_MSG), NAME(FI_RMA), NAME(FI_TAGGED), NAME(FI_ATOMIC), NAME(FI_MULTICAST), NAME(FI_COLLECTIVE),
		NAME(FI_READ), NAME(FI_WRITE), NAME(FI_RECV), NAME(FI_SEND), NAME(FI_TRANSMIT), NAME(FI_REMOTE_READ),
		NAME(FI_REMOTE_WRITE), NAME(FI_MULTI_RECV), NAME(FI_REMOTE_CQ_DATA), NAME(FI_MORE), NAME(FI_PEEK),
		NAME(FI_TRIGGER), NAME(FI_FENCE), NAME(FI_COMPLETION), NAME(FI_EVENT), NAME(FI_INJECT),
		NAME(FI_INJECT_COMPLETE), NAME(FI_TRANSMIT_COMPLETE), NAME(FI_DELIVERY_COMPLETE), NAME(FI_AFFINITY),
		NAME(FI_COMMIT_COMPLETE), NAME(FI_MATCH_COMPLETE), NAME(FI_MR_DMABUF), NAME(FI_AV_USER_ID), NAME(FI_PEER),
		NAME(FI_HMEM), NAME(FI_HMEM_HOST_ALLOC), NAME(FI_HMEM_DEVICE_ONLY), NAME(FI_RMA_PMEM), NAME(FI_SOURCE_ERR),
		NAME(FI_SHARED_AV), NAME(FI_NAMED_RX_CTX), NAME(FI_AUTH_KEY), NAME(FI_CLAIM), NAME(FI_DISCARD),
		NAME(FI_SYMMETRIC), NAME(FI_SYNC_ERR), NAME(FI_SELECTIVE_COMPLETION),
		NAME(FI_EXACT_DIRECTED_RECV), NAME(FI_ORDER_RAR), NAME(FI_ORDER_RAW), NAME(FI_ORDER_RAS), NAME(FI_ORDER_WAR),
		NAME(FI_ORDER_WAW), NAME(FI_ORDER_WAS), NAME(FI_ORDER_SAR), NAME(FI_ORDER_SAW), NAME(FI_ORDER_SAS),
		/* These are newer than the headers, or deprecated in them. */
		{ "FI_RESCAN", 1ull << 35 }, { "FI_FIREWALL_ADDR", 1ull << 42 },
		{ "FI_MR_SINGLE_USE", 1ull << 41 }, { "FI_ORDER_DATA", 1ull << 16 }, { "FI_XPU", 1ull << 44 },
	};
	for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
		char *found = known[i].flag == flag ? strstr(text, known[i].name) : NULL;
		if (found && found[strlen(known[i].name)] == ' ')
			return 1;
	}
	return 0;
}

static int says_what_works(void)
{
	return strstr(rfabric_last_error(), "accepted: ") || strstr(rfabric_last_error(), "remedy: ");
}

static void drain(void)
{
	struct fi_cq_tagged_entry entry;
	for (ssize_t got = 1; got != -FI_EAGAIN;)
		if ((got = fi_cq_read(cq, &entry, 1)) == -FI_EAVAIL)
			fi_cq_readerr(cq, &(struct fi_cq_err_entry){ 0 }, 0);
}

/* `undo` runs after a call that was accepted. FI_EAGAIN is no refusal. */
#define SWEEP(call, undo) do { \
	int refused = 0; \
	for (int bit = 0; bit < 64; bit++) { \
		uint64_t flag = 1ull << bit; \
		fi_open(FI_VERSION(2, 1), "no text is left from before", NULL, 0, 0, &(struct fid *){ 0 }, NULL); \
		ssize_t status = (call); \
		if (status >= 0 || status == -FI_EAGAIN) { \
			undo; \
		} else if (refused++, !names(bit) || !says_what_works()) { \
			fprintf(stderr, "%s does not name bit %d:\n%s\n", #call, bit, rfabric_last_error()); \
			exit(1); \
		} \
		drain(); \
	} \
	CHECK(refused > 0 || !getenv("FI_RFABRIC_STRICT")); \
	calls++; \
} while (0)

static int search(uint64_t flags, struct fi_info *hints)
{
	struct fi_info *found;
	hints->fabric_attr->prov_name = strdup("tcp");
	int status = fi_getinfo(FI_VERSION(2, 1), "127.0.0.1", NULL, flags, hints, &found);
	fi_freeinfo(status ? NULL : found);
	fi_freeinfo(hints);
	return status;
}

#define HINT(field) ({ struct fi_info *hints = fi_allocinfo(); hints->field = flag; search(0, hints); })

static int bind_fresh(struct fid *object, uint64_t flags)
{
	struct fid_ep *fresh;
	OK(fi_endpoint(domain, info, &fresh, NULL));
	int status = fi_ep_bind(fresh, object, flags);
	OK(fi_close(&fresh->fid));
	return status;
}

static int bind_region(struct fid *object, uint64_t flags)
{
	struct fid_mr *fresh;
	OK(fi_mr_reg(domain, bytes, 8, FI_REMOTE_WRITE, 0, 99, 0, &fresh, NULL));
	int status = fi_mr_bind(fresh, object, flags);
	OK(fi_close(&fresh->fid));
	return status;
}

static void sweep_control(void)
{
	struct fid_fabric *a_fabric;
	struct fid_domain *a_domain;
	struct fid_ep *an_ep;
	struct fid_av *an_av;
	struct fid_cq *a_cq;
	struct fid_eq *eq;
	struct fid_cntr *counter;
	struct fid_mr *a_region;
	struct iovec iov = { bytes, 8 };
	struct fi_mr_attr region = { .mr_iov = &iov, .iov_count = 1, .access = FI_SEND };
	fi_addr_t addr;
	uint32_t event;
	int status_of_insert;

	SWEEP(search(flag, fi_allocinfo()), );
	SWEEP(HINT(caps), );
	SWEEP(HINT(tx_attr->op_flags), );
	SWEEP(HINT(rx_attr->op_flags), );
	SWEEP(HINT(tx_attr->msg_order), );
	SWEEP(fi_fabric2(info, &a_fabric, flag, NULL), OK(fi_close(&a_fabric->fid)));
	SWEEP(fi_domain2(fabric, info, &a_domain, flag, NULL), OK(fi_close(&a_domain->fid)));
	SWEEP(fi_endpoint2(domain, info, &an_ep, flag, NULL), OK(fi_close(&an_ep->fid)));
	SWEEP(fi_av_open(domain, &(struct fi_av_attr){ .flags = flag }, &an_av, NULL), OK(fi_close(&an_av->fid)));
	SWEEP(fi_cq_open(domain, &(struct fi_cq_attr){ .flags = flag }, &a_cq, NULL), OK(fi_close(&a_cq->fid)));
	SWEEP(fi_eq_open(fabric, &(struct fi_eq_attr){ .flags = flag }, &eq, NULL), OK(fi_close(&eq->fid)));
	SWEEP(fi_cntr_open(domain, &(struct fi_cntr_attr){ .flags = flag }, &counter, NULL), OK(fi_close(&counter->fid)));
	SWEEP(fi_mr_reg(domain, bytes, 8, FI_SEND, 0, 0, flag, &a_region, NULL), OK(fi_close(&a_region->fid)));
	SWEEP(fi_mr_reg(domain, bytes, 8, flag, 0, 0, 0, &a_region, NULL), OK(fi_close(&a_region->fid)));
	SWEEP(fi_mr_regv(domain, &iov, 1, FI_SEND, 0, 0, flag, &a_region, NULL), OK(fi_close(&a_region->fid)));
	SWEEP(fi_mr_regattr(domain, &region, flag, &a_region), OK(fi_close(&a_region->fid)));
	SWEEP(fi_mr_refresh(mr, &iov, 1, flag), );
	SWEEP(fi_mr_raw_attr(mr, result, (uint8_t *)bytes, &(size_t){ 8 }, flag), );
	SWEEP(fi_mr_map_raw(domain, 0, (uint8_t *)bytes, 8, result, flag), );
	SWEEP(fi_av_insert(av, name, 1, &addr, flag, &status_of_insert), );
	SWEEP(fi_av_insertsvc(av, "127.0.0.1", "9", &addr, flag, &status_of_insert), );
	SWEEP(fi_av_insertsym(av, "127.0.0.1", 1, "9", 1, &addr, flag, &status_of_insert), );
	SWEEP(fi_av_remove(av, &addr, 1, flag), );
	SWEEP(fi_query_atomic(domain, FI_UINT64, flag == FI_COMPARE_ATOMIC ? FI_CSWAP : FI_SUM, NULL, flag), );
	SWEEP(fi_cq_readerr(cq, &(struct fi_cq_err_entry){ 0 }, flag), );

	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ 0 }, &counter, NULL));
	SWEEP(bind_fresh(&cq->fid, FI_RECV | flag), );
	SWEEP(bind_fresh(&av->fid, flag), );
	SWEEP(bind_fresh(&eq->fid, flag), );
	SWEEP(bind_fresh(&counter->fid, flag), );
	SWEEP(bind_region(&counter->fid, flag), );
	SWEEP(bind_region(&ep->fid, flag), );
	SWEEP(fi_domain_bind(domain, &eq->fid, flag), );
	SWEEP(fi_eq_write(eq, FI_NOTIFY, bytes, 8, flag), );
	SWEEP(fi_eq_read(eq, &event, bytes, 8, flag), );
	SWEEP(fi_eq_readerr(eq, &(struct fi_eq_err_entry){ 0 }, flag), );
	SWEEP(fi_control(&counter->fid, FI_SETOPSFLAG, &flag), );
	SWEEP(fi_eq_sread(eq, &event, bytes, 8, 0, flag), );
	SWEEP(fi_control(&ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | flag }), );
	OK(fi_close(&counter->fid));
	OK(fi_close(&eq->fid));
}

static void sweep_transfers(void)
{
	struct iovec iov = { bytes, 8 };
	struct fi_ioc one = { bytes, 1 }, fetched = { result, 1 };
	struct fi_msg msg = { .msg_iov = &iov, .iov_count = 1, .addr = self, .context = &context };
	struct fi_msg_tagged tagged = { .msg_iov = &iov, .iov_count = 1, .addr = self, .context = &context };
	struct fi_msg_rma rma = { &iov, NULL, 1, self, &(struct fi_rma_iov){ 0, 8, KEY }, 1, NULL, 0 };
	struct fi_msg_atomic sum = { &one, NULL, 1, self, &(struct fi_rma_ioc){ 0, 1, KEY }, 1, FI_UINT64, FI_SUM, NULL, 0 }, swap = sum;
	swap.op = FI_CSWAP;

	SWEEP(fi_sendmsg(ep, &msg, flag), );
	SWEEP(fi_recvmsg(ep, &msg, flag), );
	SWEEP(fi_tsendmsg(ep, &tagged, flag), );
	/* A claim needs a message that a peek has reserved. */
	SWEEP(fi_trecvmsg(ep, &tagged, flag == FI_CLAIM ? FI_PEEK | flag : flag), );
	SWEEP(fi_readmsg(ep, &rma, flag), );
	SWEEP(fi_writemsg(ep, &rma, flag), );
	SWEEP(fi_atomicmsg(ep, &sum, flag), );
	SWEEP(fi_fetch_atomicmsg(ep, &sum, &fetched, NULL, 1, flag), );
	SWEEP(fi_compare_atomicmsg(ep, &swap, &one, NULL, 1, &fetched, NULL, 1, flag), );
}

int main(void)
{
	open_objects("tcp", FI_VERSION(2, 1));
	enable();
	sweep_control();
	sweep_transfers();
	close_objects();
	printf("%d calls\n", calls);
}
