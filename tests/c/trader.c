/*
 * trader NAME PEER: one of two unrelated programs that trade checked messages of all sizes, writes, reads and
 * atomics, until a file called "stop" appears. It knows nothing of suspension.
 *
 * They meet in the current directory, and report there by symbolic links, which take no descriptor:
 * NAME.round counts the rounds, and NAME.result is "ok" or what went wrong.
 */
#define _GNU_SOURCE
#include <poll.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rfabric.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST = 1 << 20, WINDOW = 70000, LAST = 1 };
static const size_t sizes[] = { 0, 8, 33, 1000, 8193, 20000, 140000, 300000, LONGEST };
enum { BATCH = sizeof sizes / sizeof *sizes };

static struct { uint64_t count; unsigned char bytes[WINDOW]; } window;
static struct { unsigned char name[128]; uint64_t key, base; } own, peer;
static unsigned char out[BATCH][LONGEST], in[BATCH][LONGEST], written[WINDOW], read_back[WINDOW];
static const char *name;
static struct fid_fabric *fabric;
static struct fid_cq *cq;
static int wait_descriptor, under_way, peer_stops;
static size_t lengths[BATCH];

static const char *path(const char *who, const char *what)
{
	static char text[64];
	snprintf(text, sizeof text, "%s.%s", who, what);
	return text;
}

static void publish(const char *what, const char *text)
{
	char draft[64];
	snprintf(draft, sizeof draft, "%s.draft", name);
	unlink(draft);
	if (symlink(text, draft) || rename(draft, path(name, what)))
		_exit(2);
}

static void fail(const char *what)
{
	char text[2048];
	snprintf(text, sizeof text, "%s: %s", what, rfabric_last_error());
	publish("result", text);
	exit(1);
}

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

/* Takes a completion, or sleeps on the descriptor that was fetched before any suspension. */
static void progress(int timeout)
{
	struct fi_cq_tagged_entry entry;
	ssize_t got = fi_cq_read(cq, &entry, 1);
	if (got == 1) {
		under_way--;
		if (entry.flags & FI_RECV) {
			*(size_t *)entry.op_context = entry.len;
			peer_stops |= entry.tag == LAST;
		}
	} else if (got != -FI_EAGAIN) {
		fi_cq_readerr(cq, &(struct fi_cq_err_entry){ 0 }, 0);
		fail("an operation failed");
	} else if (fi_trywait(fabric, (struct fid *[]){ &cq->fid }, 1) == 0) {
		poll(&(struct pollfd){ wait_descriptor, POLLIN, 0 }, 1, timeout);
	}
}

#define POST(call) do { \
	ssize_t status; \
	while ((status = (call)) == -FI_EAGAIN) \
		progress(1); \
	if (status) \
		fail(#call); \
	under_way++; \
} while (0)

static void finish(void)
{
	while (under_way)
		progress(-1);
}

/* Every byte is known, and no two messages are alike. */
static void fill(unsigned char *bytes, size_t len, uint64_t seed)
{
	memset(bytes, (int)seed, len);
	for (size_t at = 0; at + 8 <= len; at += 509)
		memcpy(bytes + at, &(uint64_t){ seed << 24 | at }, 8);
}

static void meet(const char *other)
{
	char text[2 * sizeof own + 1];
	for (size_t i = 0; i < sizeof own; i++)
		sprintf(text + 2 * i, "%02x", ((unsigned char *)&own)[i]);
	publish("address", text);
	while (readlink(path(other, "address"), text, sizeof text - 1) < 0)
		usleep(1000);
	for (size_t i = 0; i < sizeof peer; i++)
		sscanf(text + 2 * i, "%2hhx", (unsigned char *)&peer + i);
}

/* Returns whether either side has made this round the last. */
static int trade(struct fid_ep *ep, fi_addr_t to, uint64_t round)
{
	static unsigned char expected[LONGEST];
	static uint64_t one = 1, count;
	int stops = access("stop", F_OK) == 0;
	fill(written, WINDOW, round);
	POST(fi_write(ep, written, WINDOW, NULL, to, peer.base + sizeof window.count, peer.key, NULL));
	POST(fi_fetch_atomic(ep, &one, 1, NULL, &count, NULL, to, peer.base, peer.key, FI_UINT64, FI_SUM, NULL));
	finish();
	POST(fi_read(ep, read_back, WINDOW, NULL, to, peer.base + sizeof window.count, peer.key, NULL));
	finish();
	CHECK(count == round && !memcmp(written, read_back, WINDOW));
	for (int i = 0; i < BATCH; i++) {
		size_t len = sizes[(round + i) % BATCH];
		fill(out[i], len, round * BATCH + i);
		POST(fi_tsend(ep, out[i], len, NULL, to, stops ? LAST : 0, NULL));
		POST(fi_trecv(ep, in[i], LONGEST, NULL, FI_ADDR_UNSPEC, 0, LAST, &lengths[i]));
	}
	finish();
	for (int i = 0; i < BATCH; i++) {
		size_t len = sizes[(round + i) % BATCH];
		fill(expected, len, round * BATCH + i);
		CHECK(lengths[i] == len && !memcmp(in[i], expected, len));
	}
	return stops || peer_stops;
}

int main(int count, char **arguments)
{
	struct fi_info *info, *hints = fi_allocinfo();
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_ep *ep;
	struct fid_mr *mr;
	fi_addr_t to;
	if (count != 3)
		return 2;
	name = arguments[1];
	/* What it inherited may lie outside its namespaces, where a checkpointer cannot follow. */
	closefrom(3);
	hints->caps = FI_TAGGED | FI_RMA | FI_ATOMIC;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
	CHECK(!fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
	CHECK(!fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD }, &cq, NULL));
	CHECK(!fi_control(&cq->fid, FI_GETWAIT, &wait_descriptor));
	CHECK(!fi_mr_reg(domain, &window, sizeof window, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 7, 0, &mr, NULL));
	CHECK(!fi_endpoint(domain, info, &ep, NULL) && !fi_ep_bind(ep, &av->fid, 0));
	CHECK(!fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(ep));
	CHECK(!fi_getname(&ep->fid, own.name, &(size_t){ sizeof own.name }));
	own.key = fi_mr_key(mr);
	own.base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)&window : 0;
	meet(arguments[2]);
	CHECK(fi_av_insert(av, peer.name, 1, &to, 0, NULL) == 1);
	for (uint64_t round = 0; !trade(ep, to, round);) {
		char text[24];
		snprintf(text, sizeof text, "%llu", (unsigned long long)++round);
		publish("round", text);
	}
	CHECK(!fi_close(&ep->fid) && !fi_close(&mr->fid) && !fi_close(&cq->fid) && !fi_close(&av->fid));
	CHECK(!fi_close(&domain->fid) && !fi_close(&fabric->fid));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	publish("result", "ok");
	return 0;
}
