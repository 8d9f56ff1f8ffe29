/* Each spelling of each transfer passes its arguments on in the right places, and no table of
 * operations has a null entry. */
#include "rig.h"

static uint64_t out[2] = { 11, 22 }, in[2];
static struct iovec out_iov[] = { { out, 8 }, { out + 1, 8 } }, in_iov[] = { { in, 8 }, { in + 1, 8 } };
static char sent, received;

static void no_null(const void *table)
{
	for (size_t i = 1; i < *(const size_t *)table / sizeof(void *); i++)
		CHECK(((void *const *)table)[i]);
}

static void expect_message(int sends, uint64_t tag, uint64_t data)
{
	for (int i = 0; i < sends + 1; i++) {
		struct fi_cq_tagged_entry entry = next();
		CHECK(entry.op_context == (entry.flags & FI_RECV ? &received : &sent));
		CHECK(entry.flags & FI_SEND || (entry.len == 16 && entry.tag == tag && entry.data == data));
	}
	CHECK(in[0] == 11 && in[1] == 22);
	in[0] = in[1] = 0;
}

static void messages(void)
{
#define TRADE(receive, send, sends, tag, data) do { OK(receive); OK(send); expect_message(sends, tag, data); } while (0)
#define RECV fi_recv(ep, in, 16, NULL, self, &received)
#define TRECV fi_trecv(ep, in, 16, NULL, self, 4, 1, &received)
	TRADE(RECV, fi_send(ep, out, 16, NULL, self, &sent), 1, 0, 0);
	TRADE(RECV, fi_senddata(ep, out, 16, NULL, 9, self, &sent), 1, 0, 9);
	TRADE(RECV, fi_inject(ep, out, 16, self), 0, 0, 0);
	TRADE(RECV, fi_injectdata(ep, out, 16, 9, self), 0, 0, 9);
	TRADE(fi_recvv(ep, in_iov, NULL, 2, self, &received), fi_sendv(ep, out_iov, NULL, 2, self, &sent), 1, 0, 0);
	TRADE(fi_recvmsg(ep, &(struct fi_msg){ in_iov, NULL, 2, self, &received, 0 }, 0),
	      fi_sendmsg(ep, &(struct fi_msg){ out_iov, NULL, 2, self, &sent, 9 }, FI_REMOTE_CQ_DATA), 1, 0, 9);
	TRADE(TRECV, fi_tsend(ep, out, 16, NULL, self, 5, &sent), 1, 5, 0);
	TRADE(TRECV, fi_tsenddata(ep, out, 16, NULL, 9, self, 5, &sent), 1, 5, 9);
	TRADE(TRECV, fi_tinject(ep, out, 16, self, 5), 0, 5, 0);
	TRADE(TRECV, fi_tinjectdata(ep, out, 16, 9, self, 5), 0, 5, 9);
	TRADE(fi_trecvv(ep, in_iov, NULL, 2, self, 4, 1, &received), fi_tsendv(ep, out_iov, NULL, 2, self, 5, &sent), 1, 5, 0);
	TRADE(fi_trecvmsg(ep, &(struct fi_msg_tagged){ in_iov, NULL, 2, self, 4, 1, &received, 0 }, 0),
	      fi_tsendmsg(ep, &(struct fi_msg_tagged){ out_iov, NULL, 2, self, 5, 0, &sent, 9 }, FI_REMOTE_CQ_DATA), 1, 5, 9);
}

/* Words 1 and 2 of the window hold 1 and 2 before each access. */
#define ACCESS(call, completions, first, second, fetched) do { \
	window[1] = 1, window[2] = 2, in[0] = in[1] = 0; \
	OK(call); \
	for (int i = 0; i < completions; i++) { \
		struct fi_cq_tagged_entry entry = next(); \
		CHECK(entry.flags & FI_REMOTE_WRITE ? entry.data == 9 : entry.op_context == &sent); \
	} \
	CHECK(window[0] == 0 && window[1] == first && window[2] == second && in[0] == fetched && in[1] == 2 * fetched); \
} while (0)

static void rma(void)
{
	struct fi_rma_iov span = { 8, 16, KEY };
	ACCESS(fi_read(ep, in, 16, NULL, self, 8, KEY, &sent), 1, 1, 2, 1);
	ACCESS(fi_readv(ep, in_iov, NULL, 2, self, 8, KEY, &sent), 1, 1, 2, 1);
	ACCESS(fi_readmsg(ep, &(struct fi_msg_rma){ in_iov, NULL, 2, self, &span, 1, &sent, 0 }, 0), 1, 1, 2, 1);
	ACCESS(fi_write(ep, out, 16, NULL, self, 8, KEY, &sent), 1, 11, 22, 0);
	ACCESS(fi_writev(ep, out_iov, NULL, 2, self, 8, KEY, &sent), 1, 11, 22, 0);
	ACCESS(fi_writemsg(ep, &(struct fi_msg_rma){ out_iov, NULL, 2, self, &span, 1, &sent, 9 }, FI_REMOTE_CQ_DATA), 2, 11, 22, 0);
	ACCESS(fi_writedata(ep, out, 16, NULL, 9, self, 8, KEY, &sent), 2, 11, 22, 0);
	ACCESS(fi_inject_write(ep, out, 16, self, 8, KEY), 0, 11, 22, 0);
	ACCESS(fi_inject_writedata(ep, out, 16, 9, self, 8, KEY), 1, 11, 22, 0);
}

static void atomics(void)
{
	uint64_t expected[] = { 1, 3 };
	struct fi_ioc operands[] = { { out, 1 }, { out + 1, 1 } }, results = { in, 2 }, compared = { expected, 2 };
	struct fi_msg_atomic sum = { operands, NULL, 2, self, &(struct fi_rma_ioc){ 8, 2, KEY }, 1, FI_UINT64, FI_SUM, &sent, 0 }, swap = sum;
	size_t count;
	swap.op = FI_CSWAP;
	ACCESS(fi_atomic(ep, out, 2, NULL, self, 8, KEY, FI_UINT64, FI_SUM, &sent), 1, 12, 24, 0);
	ACCESS(fi_atomicv(ep, operands, NULL, 2, self, 8, KEY, FI_UINT64, FI_SUM, &sent), 1, 12, 24, 0);
	ACCESS(fi_atomicmsg(ep, &sum, 0), 1, 12, 24, 0);
	ACCESS(fi_inject_atomic(ep, out, 2, self, 8, KEY, FI_UINT64, FI_SUM), 0, 12, 24, 0);
	ACCESS(fi_fetch_atomic(ep, out, 2, NULL, in, NULL, self, 8, KEY, FI_UINT64, FI_SUM, &sent), 1, 12, 24, 1);
	ACCESS(fi_fetch_atomic(ep, NULL, 2, NULL, in, NULL, self, 8, KEY, FI_UINT64, FI_ATOMIC_READ, &sent), 1, 1, 2, 1);
	ACCESS(fi_fetch_atomicv(ep, operands, NULL, 2, &results, NULL, 1, self, 8, KEY, FI_UINT64, FI_SUM, &sent), 1, 12, 24, 1);
	ACCESS(fi_fetch_atomicmsg(ep, &sum, &results, NULL, 1, 0), 1, 12, 24, 1);
	ACCESS(fi_compare_atomic(ep, out, 2, NULL, expected, NULL, in, NULL, self, 8, KEY, FI_UINT64, FI_CSWAP, &sent), 1, 11, 2, 1);
	ACCESS(fi_compare_atomicv(ep, operands, NULL, 2, &compared, NULL, 1, &results, NULL, 1, self, 8, KEY, FI_UINT64, FI_CSWAP, &sent),
	       1, 11, 2, 1);
	ACCESS(fi_compare_atomicmsg(ep, &swap, &compared, NULL, 1, &results, NULL, 1, 0), 1, 11, 2, 1);
	CHECK(fi_atomicvalid(ep, FI_UINT64, FI_SUM, &count) == 0 && count == 512);
	CHECK(fi_fetch_atomicvalid(ep, FI_UINT64, FI_CSWAP, &count) == -FI_EOPNOTSUPP);

	long double half = 0.5L, total;
	memcpy(window + 8, &(long double){ 1e4000L }, sizeof total);
	OK(fi_inject_atomic(ep, &half, 1, self, 64, KEY, FI_LONG_DOUBLE, FI_PROD));
	memcpy(&total, window + 8, sizeof total);
	CHECK(total == 5e3999L);
}

/* Each format's entries have their own size. */
static void formats(void)
{
	size_t sizes[] = { 8, 8, 24, 40, 48 };
	for (enum fi_cq_format format = FI_CQ_FORMAT_UNSPEC; format <= FI_CQ_FORMAT_TAGGED; format++) {
		struct fid_cq *queue;
		struct fid_ep *other;
		void *entries[16] = { 0 };
		OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = format }, &queue, NULL));
		OK(fi_endpoint(domain, info, &other, NULL));
		OK(fi_ep_bind(other, &av->fid, 0) || fi_ep_bind(other, &queue->fid, FI_TRANSMIT | FI_RECV) || fi_enable(other));
		fi_addr_t own;
		char address[256];
		OK(fi_getname(&other->fid, address, &(size_t){ sizeof address }));
		CHECK(fi_av_insert(av, address, 1, &own, 0, NULL) == 1);
		OK(fi_send(other, out, 8, NULL, own, &sent) || fi_send(other, out, 8, NULL, own, &received));
		CHECK(fi_cq_read(queue, entries, 2) == 2 && entries[0] == &sent && entries[sizes[format] / 8] == &received);
		OK(fi_close(&other->fid) || fi_close(&queue->fid));
	}
}

static void others(void)
{
	struct fid_eq *eq;
	struct fid_cntr *counter;
	struct fi_param *params;
	struct fi_eq_entry event = { .data = 5 };
	uint32_t code;
	int count;
	char text[256];

	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_FD }, &eq, NULL));
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ 0 }, &counter, NULL));
	const void *tables[] = {
		fabric->fid.ops, fabric->ops, domain->fid.ops, domain->ops, domain->mr, av->fid.ops, av->ops, cq->fid.ops, cq->ops,
		eq->fid.ops, eq->ops, counter->fid.ops, counter->ops, mr->fid.ops, ep->fid.ops, ep->ops, ep->cm, ep->msg, ep->rma,
		ep->tagged, ep->atomic, ep->collective,
	};
	for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
		no_null(tables[i]);

	CHECK(fi_eq_write(eq, FI_NOTIFY, &event, sizeof event, 0) == sizeof event);
	CHECK(fi_trywait(fabric, (struct fid *[]){ &eq->fid }, 1) == -FI_EAGAIN);
	event.data = 0;
	CHECK(fi_eq_sread(eq, &code, &event, sizeof event, -1, 0) == sizeof event && code == FI_NOTIFY && event.data == 5);
	CHECK(fi_eq_sread(eq, &code, &event, sizeof event, 1, 0) == -FI_EAGAIN);
	OK(fi_close(&eq->fid) || fi_close(&counter->fid));

	CHECK(!strcmp(fi_tostr_r(text, 6, &info->ep_attr->type, FI_TYPE_EP_TYPE), "FI_EP"));
	struct rfabric_cache_statistics cache = { .hits = 1, .misses = 1 };
	CHECK(rfabric_cache_statistics(&cache, sizeof cache.hits) == 0 && cache.hits == 0 && cache.misses == 1);

	size_t len = 1;
	CHECK(fi_getname(&ep->fid, text, &len) == -FI_ETOOSMALL && len > 1);
	CHECK(fi_av_straddr(av, name, text, &(size_t){ sizeof text }) == text && strstr(text, "://"));
	if (info->addr_format == FI_ADDR_STR) {
		fi_addr_t again;
		CHECK(fi_av_insert(av, (char *[]){ name }, 1, &again, 0, NULL) == 1 && again == self);
	}
	OK(fi_getparams(&params, &count));
	CHECK(count > 5 && !strcmp(params[0].name, "FI_PROVIDER") && !strcmp(params[0].value, info->fabric_attr->prov_name));
	fi_freeparams(params);
}

int main(void)
{
	open_objects(NULL, FI_VERSION(2, 1));
	enable();
	messages();
	rma();
	atomics();
	formats();
	others();
	close_objects();
	puts("done");
}
