/* The workload through the fi_* C API, on an RDM endpoint; LD_LIBRARY_PATH picks the library.
 * usage: fabric PROVIDER TEST SIZE [safe|sleep]      prints ns
 * safe asks for FI_THREAD_SAFE, and sleep waits in fi_cq_sread.
 * Beside the tests of workload.h:
 *   read   time per fi_read, one at a time
 *   pages  time per page to write 4096 scattered ones and notify, until the target has checked them and answered
 *   start  time from fi_getinfo to an enabled endpoint */
#include "workload.h"
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define OK(call) do { long r_ = (call); if (r_ < 0) DIE("%s: %s", #call, fi_strerror(-r_)); } while (0)
#define POST(call) do { long p_; while ((is_posting = (p_ = (call)) == -FI_EAGAIN)) reap(); OK(p_); } while (0)

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;
static fi_addr_t peer;
static struct { char name[256]; uint64_t addr, key; } me, other;

static int is_thread_safe, sleeps, is_posting;

static void reap(void)
{
	struct fi_cq_tagged_entry done[WINDOW];
	/* A refused post, or a meeting, may have no completion to wait for. */
	long n = sleeps && pending && !is_posting ? fi_cq_sread(cq, done, WINDOW, NULL, 1000) : fi_cq_read(cq, done, WINDOW);
	if (n > 0)
		pending -= n;
	else if (n != -FI_EAGAIN)
		DIE("fi_cq_read: %s", fi_strerror(-n));
}

static void put(const void *buf, size_t len, uint64_t tag)
{
	if (len <= 64 && len <= info->tx_attr->inject_size) {
		POST(fi_tinject(ep, buf, len, peer, tag));
	} else {
		POST(fi_tsend(ep, buf, len, NULL, peer, tag, NULL));
		pending++;
	}
}

static void get(void *buf, size_t len, uint64_t tag)
{
	POST(fi_trecv(ep, buf, len, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
	pending++;
}

static void store(size_t offset)
{
	POST(fi_write(ep, pages + offset, size, NULL, peer, other.addr + offset, other.key, NULL));
	pending++;
}

static void settle(void) { drain(); }

static int rma_read(void)
{
	for (int i = 0; i < 16 && !rank; i++) {
		stamp(rx, 0);
		POST(fi_read(ep, rx, size, NULL, peer, other.addr, other.key, NULL));
		pending++;
		drain();
		expect(rx, 7);
	}
	return 16;
}

enum { PAGES = 4096, PAGES_AT_ONCE = 512, WARM_ROUNDS = 2, LEAST_ROUNDS = 3 };

static double take_pages(void)
{
	for (uint64_t round;;) {
		get(&round, 8, 1);
		drain();
		if (!round)
			return 0;
		for (size_t page = 0; page < PAGES; page++)
			if (memcmp(pages + page * size, &round, 8))
				DIE("page %zu has not landed", page);
		put(&round, 8, 1);
	}
}

static double write_pages(void)
{
	uint64_t round = 0, answer;
	double began = now();
	while (round < WARM_ROUNDS + LEAST_ROUNDS || now() - began < 0.3) {
		if (round++ == WARM_ROUNDS)
			began = now();
		for (size_t page = 0; page < PAGES; page++)
			memcpy(pages + page * size, &round, 8);
		for (size_t i = 0; i < PAGES; i++) {
			struct iovec local = { pages + i * 1237 % PAGES * size, size };
			struct fi_rma_iov remote = { other.addr + i * 2741 % PAGES * size, size, other.key };
			struct fi_msg_rma write = { &local, NULL, 1, peer, &remote, 1, NULL, 0 };
			while (pending == PAGES_AT_ONCE)
				reap();
			POST(fi_writemsg(ep, &write, FI_DELIVERY_COMPLETE));
			pending++;
		}
		drain();
		put(&round, 8, 1);
		get(&answer, 8, 1);
		drain();
	}
	double each = (now() - began) * 1e9 / ((round - WARM_ROUNDS) * PAGES);
	put(&(uint64_t){0}, 8, 1);
	return each;
}

static void open_endpoint(const char *provider, const char *test)
{
	struct fi_info *hints = fi_allocinfo();
	hints->fabric_attr->prov_name = strdup(provider);
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_TAGGED | FI_RMA;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = is_thread_safe ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	if (!strcmp(test, "deep"))
		hints->rx_attr->size = DEEP;
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_TAGGED, .size = 2 * DEEP };
	cq_attr.wait_obj = sleeps ? FI_WAIT_UNSPEC : FI_WAIT_NONE;
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &av_attr, &av, NULL));
	OK(fi_cq_open(domain, &cq_attr, &cq, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
}

int main(int argc, char **argv)
{
	is_thread_safe = argc == 5 && !strcmp(argv[4], "safe");
	sleeps = argc == 5 && !strcmp(argv[4], "sleep");
	if (argc != 4 + is_thread_safe + sleeps || (size = atol(argv[3])) < 8)
		DIE("usage: fabric PROVIDER lat|fresh|rate|deep|tail|brief|write|read|pages|start SIZE(>=8) [safe|sleep]");
	const char *test = argv[2];
	split(20);
	double t0 = now();
	open_endpoint(argv[1], test);
	double figure = (now() - t0) * 1e9;
	pin();

	allocate_buffers();
	size_t exposed = (strcmp(test, "pages") ? WINDOW : PAGES) * size;
	if (!strcmp(test, "pages")) {
		free(pages);
		pages = memset(aligned_alloc(4096, exposed), 1, exposed);
	}
	stamp(pages, 7);
	OK(fi_mr_reg(domain, pages, exposed, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
	me.key = fi_mr_key(mr);
	me.addr = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)pages : 0;
	size_t name_len = sizeof me.name;
	OK(fi_getname(&ep->fid, me.name, &name_len));
	swap(&me, &other, sizeof me);
	if (fi_av_insert(av, other.name, 1, &peer, 0, NULL) != 1)
		DIE("fi_av_insert failed");

	if (!strcmp(test, "read"))
		figure = measure(rma_read);
	else if (!strcmp(test, "pages"))
		figure = rank ? take_pages() : write_pages();
	else if (strcmp(test, "start"))
		figure = run_test(test);
	meet();

	OK(fi_close(&mr->fid));
	OK(fi_close(&ep->fid));
	OK(fi_close(&cq->fid));
	OK(fi_close(&av->fid));
	OK(fi_close(&domain->fid));
	OK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	return report(figure);
}
