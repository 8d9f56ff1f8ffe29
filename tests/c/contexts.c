/* What only C has a form for: aliases, triggers in contexts, work structs, sets and an imported log. */
#include "rig.h"
#include <rdma/fi_ext.h>
#include <rdma/fi_trigger.h>

static struct fid_cntr *cntr;

static void triggers(void)
{
	struct fid_ep *alias;
	char room[8] = "";
	struct fi_triggered_context trigger = { FI_TRIGGER_THRESHOLD, { .threshold = { cntr, 1 } } };
	OK(fi_ep_alias(ep, &alias, FI_TRANSMIT | FI_TRIGGER));
	OK(fi_send(alias, "late", 5, NULL, self, &trigger));
	OK(fi_recv(ep, room, sizeof room, NULL, FI_ADDR_UNSPEC, room));
	CHECK(fi_cq_read(cq, &(struct fi_cq_tagged_entry){ 0 }, 1) == -FI_EAGAIN);
	OK(fi_cntr_add(cntr, 1));
	CHECK(((uintptr_t)next().op_context ^ (uintptr_t)next().op_context) == ((uintptr_t)&trigger ^ (uintptr_t)room));
	CHECK(!strcmp(room, "late"));
	OK(fi_close(&alias->fid));

	struct fi_op_cntr add = { cntr, 40 };
	struct fi_deferred_work work = { .threshold = 2, .triggering_cntr = cntr, .op_type = FI_OP_CNTR_ADD, .op.cntr = &add };
	struct fi_deferred_work unwanted = work;
	OK(fi_control(&domain->fid, FI_QUEUE_WORK, &work));
	OK(fi_control(&domain->fid, FI_QUEUE_WORK, &unwanted));
	OK(fi_control(&domain->fid, FI_CANCEL_WORK, &unwanted));
	OK(fi_cntr_add(cntr, 1));
	CHECK(fi_cntr_read(cntr) == 42);
}

static void scalable_and_sets(void)
{
	struct fid_wait *wait;
	struct fid_poll *poll;
	struct fid_cq *queue;
	struct fid_av *peers;
	struct fid_ep *sep, *tx, *rx;
	OK(fi_wait_open(fabric, &(struct fi_wait_attr){ .wait_obj = FI_WAIT_UNSPEC }, &wait));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .wait_obj = FI_WAIT_SET, .wait_set = wait }, &queue, &queue));
	OK(fi_poll_open(domain, &(struct fi_poll_attr){ 0 }, &poll));
	OK(fi_poll_add(poll, &queue->fid, 0));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .rx_ctx_bits = 2 }, &peers, NULL));
	struct fi_info *wide = fi_dupinfo(info);
	wide->ep_attr->tx_ctx_cnt = wide->ep_attr->rx_ctx_cnt = 4;
	OK(fi_scalable_ep(domain, wide, &sep, NULL));
	fi_freeinfo(wide);
	OK(fi_scalable_ep_bind(sep, &peers->fid, 0));
	OK(fi_tx_context(sep, 1, NULL, &tx, NULL));
	OK(fi_rx_context(sep, 3, NULL, &rx, NULL));
	OK(fi_ep_bind(tx, &queue->fid, FI_TRANSMIT));
	OK(fi_ep_bind(rx, &queue->fid, FI_RECV));
	OK(fi_enable(tx) || fi_enable(rx) || fi_enable(sep));
	fi_addr_t own;
	OK(fi_getname(&sep->fid, name, &(size_t){ sizeof name }));
	CHECK(fi_av_insert(peers, name, 1, &own, 0, NULL) == 1);

	char room[8];
	void *found[2];
	OK(fi_recv(rx, room, sizeof room, NULL, FI_ADDR_UNSPEC, NULL));
	CHECK(fi_wait(wait, 1) == -FI_ETIMEDOUT && fi_poll(poll, found, 2) == 0);
	OK(fi_inject(tx, "third", 6, fi_rx_addr(own, 3, 2)));
	OK(fi_wait(wait, 20000));
	CHECK(fi_poll(poll, found, 2) == 1 && found[0] == &queue && !strcmp(room, "third"));
	OK(fi_poll_del(poll, &queue->fid, 0));
	struct fid *objects[] = { &tx->fid, &rx->fid, &sep->fid, &peers->fid, &poll->fid, &queue->fid, &wait->fid };
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		OK(fi_close(objects[i]));
}

static char logged[4096];

static int wants_warnings(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem, uint64_t flags)
{
	(void)provider, (void)subsystem, (void)flags;
	return level == FI_LOG_WARN;
}

static void keep_line(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem,
		      const char *function, int line, const char *message)
{
	(void)provider, (void)level, (void)subsystem, (void)function, (void)line;
	snprintf(logged, sizeof logged, "%s", message);
}

/* The refusal goes to the program, and the test checks that standard error stays empty. */
static void imported_log(void)
{
	struct fi_ops_log functions = { .size = sizeof functions, .enabled = wants_warnings, .log = keep_line };
	struct fid_logging log = { .ops = &functions };
	OK(fi_import_log(FI_VERSION(2, 1), 0, &log));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_RECV | FI_MULTI_RECV) == -FI_EBADFLAGS && strstr(logged, "FI_MULTI_RECV"));
	OK(fi_close(&log.fid));
}

int main(void)
{
	wanted_caps = FI_MSG | FI_TRIGGER | FI_NAMED_RX_CTX;
	open_objects(NULL, FI_VERSION(2, 1));
	enable();
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ 0 }, &cntr, NULL));
	triggers();
	scalable_and_sets();
	imported_log();
	OK(fi_close(&cntr->fid));
	close_objects();
	puts("done");
}
