/* Runs sequences of libfabric calls, one from each line of standard input, each in a process of its own.
 *
 *     interpreter PROVIDER MILLISECONDS
 *
 * A step is VERB[:OBJECT[:OBJECT]][=NUMBER], and a transfer's step checks what it has moved, waiting for that
 * many milliseconds. For each line it prints "ok", or the index of the step that failed and the error.
 * It uses nothing of rfabric's own, so that it runs on any libfabric. */
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define IS(word) !strcmp(verb, word)
#define TRY(call) do { long status_ = (call); if (status_ < 0) return status_; } while (0)
#define UNTIL(condition) for (double end_ = now() + patience; !(condition); reap()) if (now() > end_) return -FI_ETIMEDOUT
#define POST(call) do { long posted_; UNTIL((posted_ = (call)) != -FI_EAGAIN); TRY(posted_); } while (0)
#define THE(type, name) ((struct type *)*object(name))
#define OUT(type, name) ((struct type **)object(name))

enum { KEY = 7, WORD = 0x1234, TAG = 5, MR_BASIC = 1 };

static const char *provider;
static double patience;
static uint32_t version = FI_VERSION(2, 1);
static struct fi_info *hints, *info;
static fi_addr_t self = FI_ADDR_UNSPEC;
static uint64_t source = WORD, sink, window[8], key, base;
static struct fi_context2 contexts[64];
static int used_contexts, completions, failure;
static struct fid_ep *sender, *receiver;

static struct fid **object(const char *name)
{
	static struct { char name[16]; struct fid *fid; } objects[32];
	size_t i = 0;
	while (*objects[i].name && strcmp(objects[i].name, name))
		i++;
	snprintf(objects[i].name, sizeof objects[i].name, "%s", name);
	return &objects[i].fid;
}

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

static void reap(void)
{
	for (const char **name = (const char *[]){ "cq", "cq2", NULL }; *name; name++) {
		struct fi_cq_tagged_entry entry;
		struct fi_cq_err_entry error = { 0 };
		ssize_t got = *object(*name) ? fi_cq_read(THE(fid_cq, *name), &entry, 1) : 0;
		completions += got > 0;
		if (got == -FI_EAVAIL && fi_cq_readerr(THE(fid_cq, *name), &error, 0) > 0)
			failure = error.err;
	}
	if (*object("cntr"))
		fi_cntr_read(THE(fid_cntr, "cntr"));
	sched_yield();
}

static long hint(const char *verb, uint64_t number)
{
#define FIELD(path) if (IS(#path)) return hints->path = number, 0;
#define CHANGE(path) if (IS("+" #path)) return hints->path |= number, 0; FIELD(path)
	CHANGE(caps) CHANGE(mode) CHANGE(domain_attr->mr_mode) CHANGE(domain_attr->caps) CHANGE(domain_attr->mode)
	CHANGE(tx_attr->caps) CHANGE(tx_attr->mode) CHANGE(tx_attr->op_flags) CHANGE(tx_attr->msg_order) CHANGE(tx_attr->comp_order)
	CHANGE(rx_attr->caps) CHANGE(rx_attr->mode) CHANGE(rx_attr->op_flags) CHANGE(rx_attr->msg_order) CHANGE(rx_attr->comp_order)
	FIELD(addr_format) FIELD(ep_attr->type) FIELD(ep_attr->protocol) FIELD(ep_attr->protocol_version) FIELD(ep_attr->max_msg_size)
	FIELD(ep_attr->max_order_raw_size) FIELD(ep_attr->max_order_war_size) FIELD(ep_attr->max_order_waw_size)
	FIELD(ep_attr->mem_tag_format) FIELD(ep_attr->tx_ctx_cnt) FIELD(ep_attr->rx_ctx_cnt) FIELD(ep_attr->msg_prefix_size)
	FIELD(tx_attr->inject_size) FIELD(tx_attr->size) FIELD(tx_attr->iov_limit) FIELD(tx_attr->rma_iov_limit) FIELD(tx_attr->tclass)
	FIELD(rx_attr->size) FIELD(rx_attr->iov_limit) FIELD(rx_attr->total_buffered_recv)
	FIELD(domain_attr->threading) FIELD(domain_attr->control_progress) FIELD(domain_attr->data_progress)
	FIELD(domain_attr->resource_mgmt) FIELD(domain_attr->av_type) FIELD(domain_attr->mr_key_size) FIELD(domain_attr->cq_data_size)
	FIELD(domain_attr->cq_cnt) FIELD(domain_attr->ep_cnt) FIELD(domain_attr->tx_ctx_cnt) FIELD(domain_attr->rx_ctx_cnt)
	FIELD(domain_attr->max_ep_tx_ctx) FIELD(domain_attr->max_ep_rx_ctx) FIELD(domain_attr->max_ep_stx_ctx)
	FIELD(domain_attr->max_ep_srx_ctx) FIELD(domain_attr->cntr_cnt) FIELD(domain_attr->mr_iov_limit) FIELD(domain_attr->mr_cnt)
	FIELD(domain_attr->max_err_data)
	abort();
}

static long search(const char *node, uint64_t flags)
{
	TRY(fi_getinfo(version, node, NULL, flags, hints, &info));
	/* Upstream answers for "tcp" with "tcp;ofi_rxm" too, which has a turn of its own. */
	while (info && strcmp(info->fabric_attr->prov_name, provider))
		info = info->next;
	return info ? 0 : -FI_ENODATA;
}

/* The number is the flags, or the attribute that `field` names. */
static long open_object(const char *verb, const char *field, uint64_t number)
{
#define ATTR(name, usual) (!strcmp(field, name) ? number : (usual))
	struct fid_fabric *fabric = THE(fid_fabric, "fabric");
	struct fid_domain *domain = THE(fid_domain, "domain");
	uint64_t flags = ATTR("", 0);
	if (IS("fabric"))
		return flags ? fi_fabric2(info, OUT(fid_fabric, verb), flags, NULL) : fi_fabric(info->fabric_attr, OUT(fid_fabric, verb), NULL);
	if (IS("domain"))
		return fi_domain2(fabric, info, OUT(fid_domain, verb), flags, NULL);
	if (IS("av")) {
		struct fi_av_attr attr = { .type = ATTR("type", FI_AV_TABLE), .count = ATTR("count", 4), .flags = flags };
		return fi_av_open(domain, &attr, OUT(fid_av, verb), NULL);
	}
	if (IS("cq") || IS("cq2")) {
		struct fi_cq_attr attr = { .size = ATTR("size", 64), .format = ATTR("format", FI_CQ_FORMAT_TAGGED), .flags = flags,
			.wait_obj = ATTR("wait", FI_WAIT_NONE), .wait_cond = ATTR("cond", 0) };
		return fi_cq_open(domain, &attr, OUT(fid_cq, verb), NULL);
	}
	if (IS("cntr") || IS("cntr2")) {
		struct fi_cntr_attr attr = { .events = ATTR("events", 0), .wait_obj = ATTR("wait", FI_WAIT_NONE), .flags = flags };
		return fi_cntr_open(domain, &attr, OUT(fid_cntr, verb), NULL);
	}
	if (IS("eq"))
		return fi_eq_open(fabric, &(struct fi_eq_attr){ .size = 16, .wait_obj = ATTR("wait", FI_WAIT_UNSPEC), .flags = flags }, OUT(fid_eq, verb), NULL);
	if (IS("mr")) {
		uint64_t access = ATTR("only", FI_REMOTE_READ | FI_REMOTE_WRITE | ATTR("access", 0));
		TRY(fi_mr_reg(domain, window, sizeof window, access, 0, KEY, flags, OUT(fid_mr, verb), NULL));
		key = fi_mr_key(THE(fid_mr, verb));
		base = info->domain_attr->mr_mode & (FI_MR_VIRT_ADDR | MR_BASIC) ? (uintptr_t)window : 0;
		return 0;
	}
	if (IS("stx"))
		return fi_stx_context(domain, info->tx_attr, OUT(fid_stx, verb), NULL);
	if (IS("sep"))
		return fi_scalable_ep(domain, info, OUT(fid_ep, verb), NULL);
	if (IS("pep"))
		return fi_passive_ep(fabric, info, OUT(fid_pep, verb), NULL);
	if (IS("poll"))
		return fi_poll_open(domain, &(struct fi_poll_attr){ .flags = flags }, OUT(fid_poll, verb));
	if (IS("wait"))
		return fi_wait_open(fabric, &(struct fi_wait_attr){ .wait_obj = ATTR("wait", FI_WAIT_UNSPEC), .flags = flags }, OUT(fid_wait, verb));
	if (IS("alias"))
		return fi_ep_alias(sender, OUT(fid_ep, verb), FI_TRANSMIT | flags);
	long status = IS("ep") ? fi_endpoint2(domain, info, OUT(fid_ep, verb), flags, NULL)
		: IS("srx") ? fi_srx_context(domain, info->rx_attr, OUT(fid_ep, verb), NULL)
		: IS("tx") ? fi_tx_context(THE(fid_ep, "sep"), 0, NULL, OUT(fid_ep, verb), NULL)
		: IS("rx") ? fi_rx_context(THE(fid_ep, "sep"), 0, NULL, OUT(fid_ep, verb), NULL)
		: (abort(), 0);
	if (IS("ep") || IS("tx"))
		sender = THE(fid_ep, verb);
	if (IS("srx") || IS("rx") || (IS("ep") && !receiver))
		receiver = THE(fid_ep, verb);
	return status;
}

static long insert(struct fid *endpoint, uint64_t flags)
{
	char name[256], *names[] = { name };
	int status;
	TRY(fi_getname(endpoint, name, &(size_t){ sizeof name }));
	long count = fi_av_insert(THE(fid_av, "av"), info->addr_format == FI_ADDR_STR ? (void *)names : name, 1, &self, flags, &status);
	return count == 0 ? -FI_EINVAL : count;
}

/* Connects "ep" to "pep", which listens. What accepts becomes the receiver. */
static long connect_to_self(void)
{
	char name[256];
	uint32_t event;
	struct fi_eq_cm_entry entry;
	struct fid_eq *eq = THE(fid_eq, "eq");
	TRY(fi_getname(*object("pep"), name, &(size_t){ sizeof name }));
	TRY(fi_connect(sender, name, NULL, 0));
	UNTIL(fi_eq_read(eq, &event, &entry, sizeof entry, 0) > 0);
	TRY(fi_endpoint(THE(fid_domain, "domain"), entry.info, OUT(fid_ep, "ep2"), NULL));
	receiver = THE(fid_ep, "ep2");
	TRY(fi_ep_bind(receiver, &eq->fid, 0));
	TRY(fi_ep_bind(receiver, *object("cq"), FI_TRANSMIT | FI_RECV));
	TRY(fi_accept(receiver, NULL, 0));
	for (int connected = 0; connected < 2; connected++)
		UNTIL(fi_eq_read(eq, &event, &entry, sizeof entry, 0) > 0 && event == FI_CONNECTED);
	return 0;
}

static long post_receive(int is_tagged, uint64_t flags)
{
	struct iovec iov = { &sink, sizeof sink };
	void *context = &contexts[used_contexts++];
	if (is_tagged)
		POST(fi_trecvmsg(receiver, &(struct fi_msg_tagged){ &iov, NULL, 1, FI_ADDR_UNSPEC, TAG, 0, context, 0 }, flags));
	else
		POST(fi_recvmsg(receiver, &(struct fi_msg){ &iov, NULL, 1, FI_ADDR_UNSPEC, context, 0 }, flags));
	return 0;
}

static long post_send(int is_tagged, uint64_t flags)
{
	static struct iovec iov = { &source, sizeof source };
	void *context = &contexts[used_contexts++];
	if (is_tagged)
		POST(fi_tsendmsg(sender, &(struct fi_msg_tagged){ &iov, NULL, 1, self, TAG, 0, context, 0 }, flags));
	else
		POST(fi_sendmsg(sender, &(struct fi_msg){ &iov, NULL, 1, self, context, 0 }, flags));
	return 0;
}

/* Each kind moves WORD to one place, with `flags` on the call that it is named after. */
static long transfer(const char *kind, uint64_t flags)
{
	const char *verb = kind + (*kind == 't');
	int is_tagged = *kind == 't';
	void *context = &contexts[used_contexts++];
	uint64_t *place = &sink, zero = 0, old;
	struct iovec from = { &source, 8 }, to = { &sink, 8 };
	struct fi_ioc operand = { &source, 1 }, result = { &sink, 1 }, compare = { &zero, 1 };
	struct fi_rma_iov span = { base, 8, key };
	struct fi_msg_atomic atomic = { &operand, NULL, 1, self, &(struct fi_rma_ioc){ base, 1, key }, 1, FI_UINT64, FI_SUM, context, 0 };
	sink = 0;
	window[0] = IS("read") || IS("fetch") ? WORD : 0;
	if (IS("send") || IS("recv") || IS("deliver")) {
		if (!IS("deliver"))
			TRY(post_receive(is_tagged, IS("recv") ? flags : 0));
		TRY(post_send(is_tagged, IS("send") ? flags : 0));
	} else if (IS("plain")) {
		POST(fi_recv(receiver, &sink, 8, NULL, FI_ADDR_UNSPEC, context));
		POST(fi_send(sender, &source, 8, NULL, self, &contexts[used_contexts++]));
	} else if (IS("read")) {
		POST(fi_readmsg(sender, &(struct fi_msg_rma){ &to, NULL, 1, self, &span, 1, context, 0 }, flags));
	} else if (IS("fetch")) {
		POST(fi_fetch_atomicmsg(sender, &atomic, &result, NULL, 1, flags));
	} else {
		place = window;
		result.addr = &old;
		atomic.op = IS("compare") ? FI_CSWAP : FI_SUM;
		POST(IS("write") ? fi_writemsg(sender, &(struct fi_msg_rma){ &from, NULL, 1, self, &span, 1, context, 0 }, flags)
			: IS("atomic") ? fi_atomicmsg(sender, &atomic, flags)
			: IS("compare") ? fi_compare_atomicmsg(sender, &atomic, &compare, NULL, 1, &result, NULL, 1, flags)
			: (abort(), 0));
	}
	UNTIL(failure || *(volatile uint64_t *)place == WORD);
	return -failure;
}

static long step(char *text)
{
	char *digits = text, *words = strsep(&digits, "=");
	uint64_t number = digits ? strtoull(digits, NULL, 0) : 0;
	const char *verb = strsep(&words, ":"), *first = words ? strsep(&words, ":") : "";
	struct fid *subject = *first && !IS("hint") && !IS("do") && !IS("open") ? *object(first) : NULL;
	struct fid_eq *eq = THE(fid_eq, "eq");
	uint32_t event;
	uint8_t raw[8];
	if (IS("api")) return version = number, 0;
	if (IS("hint")) return hint(first, number);
	if (IS("getinfo")) return search(*first ? "127.0.0.1" : NULL, number);
	if (IS("open")) return open_object(first, words ? words : "", number);
	if (IS("bind")) return subject->ops->bind(subject, *object(words), number);
	if (IS("enable")) return fi_control(subject, FI_ENABLE, NULL);
	if (IS("close")) return *object(first) = NULL, fi_close(subject);
	if (IS("listen")) return fi_listen(THE(fid_pep, "pep"));
	if (IS("connect")) return connect_to_self();
	if (IS("shutdown")) return fi_shutdown(sender, number);
	if (IS("insert")) return insert(subject, number);
	if (IS("remove")) return fi_av_remove(THE(fid_av, "av"), &self, 1, number);
	if (IS("post")) return post_receive(0, number);
	if (IS("cancel")) return fi_cancel(&receiver->fid, &contexts[63]);
	if (IS("do")) return transfer(first, number);
	if (IS("defaults")) return fi_control(subject, FI_SETOPSFLAG, &number);
	if (IS("setopt")) return fi_setopt(subject, FI_OPT_ENDPOINT, number, &(size_t){ 64 }, sizeof(size_t));
	if (IS("getopt")) return fi_getopt(subject, FI_OPT_ENDPOINT, number, &(size_t){ 0 }, &(size_t){ sizeof(size_t) });
	if (IS("room")) return number ? fi_rx_size_left(receiver) : fi_tx_size_left(sender);
	if (IS("query")) return fi_query_atomic(THE(fid_domain, "domain"), FI_UINT64, FI_SUM, &(struct fi_atomic_attr){ 0 }, number);
	if (IS("raw")) return fi_mr_raw_attr(THE(fid_mr, "mr"), &base, raw, &(size_t){ sizeof raw }, number);
	if (IS("watch")) return fi_poll_add(THE(fid_poll, "poll"), subject, number);
	if (IS("eq_write")) return fi_eq_write(eq, FI_NOTIFY, &source, 8, number);
	if (IS("eq_read")) return fi_eq_read(eq, &event, &sink, 8, number);
	if (IS("eq_sread")) return fi_eq_sread(eq, &event, &sink, 8, 1, number);
	if (IS("cq_sread") || IS("readerr")) {
		struct fi_cq_err_entry entry = { 0 };
		long status = IS("readerr") ? fi_cq_readerr(THE(fid_cq, "cq"), &entry, number) : fi_cq_sread(THE(fid_cq, "cq"), &entry, 1, NULL, 1);
		return status == -FI_EAGAIN ? 0 : status;
	}
	if (!IS("completed") && !IS("counted"))
		abort();
	UNTIL((subject ? fi_cntr_read((struct fid_cntr *)subject) : (uint64_t)completions) >= number);
	return 0;
}

/* Upstream's shm leaves a large file behind a process that does not close it. */
static void empty_shared_memory(pid_t of)
{
	char prefix[32];
	snprintf(prefix, sizeof prefix, "%d:", of);
	DIR *directory = opendir("/dev/shm");
	for (struct dirent *entry; directory && (entry = readdir(directory));)
		if (!strncmp(entry->d_name, prefix, strlen(prefix)))
			unlinkat(dirfd(directory), entry->d_name, 0);
	if (directory)
		closedir(directory);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		return 2;
	provider = argv[1];
	patience = atoi(argv[2]) * 1e-3;
	hints = fi_allocinfo();
	hints->fabric_attr->prov_name = strdup(provider);
	/* Upstream takes long to start, and does so once. */
	if (search(NULL, 0))
		return 3;
	volatile int *index = mmap(NULL, 2 * sizeof *index, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), *code = index + 1;
	for (char line[4096]; fgets(line, sizeof line, stdin);) {
		*index = 0, *code = -FI_EOTHER;
		pid_t child = fork();
		if (!child) {
			alarm(1 + 4 * patience);
			long status = 0;
			for (char *rest = line, *word; status >= 0 && (word = strtok_r(rest, " \n", &rest)); *index += status >= 0)
				status = step(word);
			*code = status < 0 ? status : 0;
			_exit(0);
		}
		waitpid(child, NULL, 0);
		empty_shared_memory(child);
		*code ? printf("%d %s\n", *index, fi_strerror(-*code)) : puts("ok");
		fflush(stdout);
	}
}
