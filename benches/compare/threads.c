/* Threads that each stream 8-byte messages between the two ends of their own pair, in one process and one domain.
 * usage: threads PROVIDER contexts|connections THREADS      prints ns for each message, over all threads
 *   contexts     each pair is the contexts of one index, of two scalable endpoints
 *   connections  each pair is a connection to one listener */
#include "pair.h"
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#define OK(call) do { long r_ = (call); if (r_ < 0) DIE("%s: %s", #call, fi_strerror(-r_)); } while (0)

enum { PAIRS = 2, WINDOW = 64 };
static const double WARM_S = 0.05, MEASURE_S = 0.3;

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static char name[256];
static double began;

static struct pair {
	struct fid_ep *ends[2]; /* The sender, and the receiver. */
	struct fid_cq *queues[2];
	fi_addr_t receiver;
	uint64_t messages;
} pairs[PAIRS];

static void open_contexts(void)
{
	struct fid_av *av;
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE, .rx_ctx_bits = 1 }, &av, NULL));
	for (int side = 0; side < 2; side++) {
		struct fid_ep *scalable;
		fi_addr_t address;
		OK(fi_scalable_ep(domain, info, &scalable, NULL));
		OK(fi_scalable_ep_bind(scalable, &av->fid, 0));
		OK(fi_enable(scalable));
		OK(fi_getname(&scalable->fid, name, &(size_t){ sizeof name }));
		OK(fi_av_insert(av, name, 1, &address, 0, NULL));
		for (int i = 0; i < PAIRS; i++) {
			struct fid_ep **end = &pairs[i].ends[side];
			OK(side ? fi_rx_context(scalable, i, NULL, end, NULL) : fi_tx_context(scalable, i, NULL, end, NULL));
			OK(fi_ep_bind(*end, &pairs[i].queues[side]->fid, side ? FI_RECV : FI_TRANSMIT));
			OK(fi_enable(*end));
			pairs[i].receiver = fi_rx_addr(address, i, 1);
		}
	}
}

static struct fi_info *await(struct fid_eq *eq, uint32_t wanted)
{
	uint32_t event;
	struct fi_eq_cm_entry entry;
	OK(fi_eq_sread(eq, &event, &entry, sizeof entry, 10000, 0));
	if (event != wanted)
		DIE("event %u has come instead of %u", event, wanted);
	return entry.info;
}

static void open_connections(void)
{
	struct fid_eq *eq;
	struct fid_pep *listener;
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_passive_ep(fabric, info, &listener, NULL));
	OK(fi_pep_bind(listener, &eq->fid, 0));
	OK(fi_listen(listener));
	OK(fi_getname(&listener->fid, name, &(size_t){ sizeof name }));
	for (struct pair *pair = pairs; pair < pairs + PAIRS; pair++) {
		for (int side = 0; side < 2; side++) {
			OK(fi_endpoint(domain, side ? await(eq, FI_CONNREQ) : info, &pair->ends[side], NULL));
			OK(fi_ep_bind(pair->ends[side], &eq->fid, 0));
			OK(fi_ep_bind(pair->ends[side], &pair->queues[side]->fid, FI_TRANSMIT | FI_RECV));
			OK(side ? fi_accept(pair->ends[side], NULL, 0) : fi_connect(pair->ends[side], name, NULL, 0));
		}
		await(eq, FI_CONNECTED);
		await(eq, FI_CONNECTED);
	}
}

/* Returns how many receives have completed. */
static long reap(struct pair *pair)
{
	struct fi_cq_entry done[WINDOW];
	long count = 0;
	for (int side = 0; side < 2; side++)
		if ((count = fi_cq_read(pair->queues[side], done, WINDOW)) != -FI_EAGAIN)
			OK(count);
	return count > 0 ? count : 0;
}

static void *stream(void *argument)
{
	struct pair *pair = argument;
	uint64_t rooms[WINDOW], messages = 0;
	pin_to(pair - pairs);
	for (uint64_t round = 1;; round++) {
		long received = 0, status;
		for (int i = 0; i < WINDOW; i++)
			OK(fi_trecv(pair->ends[1], rooms + i, 8, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		for (int i = 0; i < WINDOW; i++) {
			while ((status = fi_tinject(pair->ends[0], &round, 8, pair->receiver, 1)) == -FI_EAGAIN)
				received += reap(pair);
			OK(status);
		}
		while (received < WINDOW)
			received += reap(pair);
		if (rooms[WINDOW - 1] != round)
			DIE("wrong payload in round %lu", round);
		double spent = now() - began - WARM_S;
		if (spent > MEASURE_S)
			break;
		messages += spent > 0 ? WINDOW : 0;
	}
	pair->messages = messages;
	return NULL;
}

int main(int argc, char **argv)
{
	int count = argc == 4 ? atoi(argv[3]) : 0;
	if (count < 1 || count > PAIRS)
		DIE("usage: threads PROVIDER contexts|connections 1|2");
	int has_contexts = !strcmp(argv[2], "contexts");
	struct fi_info *hints = fi_allocinfo();
	hints->fabric_attr->prov_name = strdup(argv[1]);
	hints->ep_attr->type = has_contexts ? FI_EP_RDM : FI_EP_MSG;
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = has_contexts ? PAIRS : 1;
	hints->caps = FI_TAGGED | (has_contexts ? FI_NAMED_RX_CTX : 0);
	hints->domain_attr->threading = FI_THREAD_SAFE;
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	for (int i = 0; i < 2 * PAIRS; i++)
		OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &pairs[i / 2].queues[i % 2], NULL));
	(has_contexts ? open_contexts : open_connections)();

	pthread_t threads[PAIRS];
	double messages = 0;
	began = now();
	for (int i = 0; i < count; i++)
		if (pthread_create(threads + i, NULL, stream, pairs + i))
			DIE("cannot start a thread");
	for (int i = 0; i < count; i++) {
		pthread_join(threads[i], NULL);
		messages += pairs[i].messages;
	}
	printf("%.1f\n", MEASURE_S * 1e9 / messages);
}
