/* What a C program is told when a call is refused, and that it can then mend the call. */
#include "rig.h"
#include <pthread.h>
#include <rdma/providers/fi_prov.h>

#define REFUSED(call, code, text) do { CHECK((call) == -(code)); SAYS(text); } while (0)

static void *elsewhere(void *unused)
{
	CHECK(!*rfabric_last_error());
	return unused;
}

static void searching(void)
{
	struct fi_info *hints = fi_allocinfo(), *found;
	pthread_t thread;
	hints->caps = FI_MSG | FI_HMEM | FI_REMOTE_COMM;
	REFUSED(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &found), FI_ENODATA, "tcp: caps FI_HMEM is not supported");
	SAYS("shm: caps FI_HMEM | FI_REMOTE_COMM is not supported");
	CHECK(!found && !pthread_create(&thread, NULL, elsewhere, NULL) && !pthread_join(thread, NULL));
	hints->fabric_attr->prov_name = strdup("tpc\n");
	REFUSED(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &found), FI_ENODATA, "\"tpc\" is no provider");
	REFUSED(fi_getinfo(FI_VERSION(3, 0), NULL, NULL, 0, NULL, &found), FI_ENOSYS, "accepted: 1.0 to 2.6");
	REFUSED(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, NULL, NULL), FI_EINVAL, "info NULL");
	fi_freeinfo(hints);
}

static void setting_up(void)
{
	struct fid_ep *other;
	struct fid_mr *region;
	struct fi_info *greedy = fi_dupinfo(info);
	greedy->tx_attr->iov_limit = 99;
	REFUSED(fi_endpoint(domain, greedy, &other, NULL), FI_EINVAL, "tx_attr.iov_limit 99 is too large");
	fi_freeinfo(greedy);
	REFUSED(fi_query_collective(domain, FI_BARRIER, &(struct fi_collective_attr){ 0 }, 0), FI_ENOSYS, "no collectives");
	REFUSED(fi_mr_reg(domain, window, 8, FI_REMOTE_READ, 0, KEY, 0, &region, NULL), FI_ENOKEY, "requested_key 0x7 is in use");
	REFUSED(fi_mr_reg(domain, window, 8, FI_SEND, 4, 0, 0, &region, NULL), FI_EINVAL, "offset 4");
	REFUSED(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_INJECT_MSG_SIZE, &(size_t){ 1 << 20 }, sizeof(size_t)), FI_EINVAL, "at most 4096");
	REFUSED(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_BUFFERED_MIN, &(size_t){ 1 }, sizeof(size_t)), FI_ENOPROTOOPT, "FI_OPT_BUFFERED_MIN");
	REFUSED(fi_ep_bind(ep, &cq->fid, FI_RECV | FI_MULTI_RECV), FI_EBADFLAGS, "FI_MULTI_RECV");
	REFUSED(fi_ep_bind(ep, &mr->fid, 0), FI_EINVAL, "FI_CLASS_MR is the wrong kind of object");
	REFUSED(fi_send(ep, window, 8, NULL, 0, NULL), FI_EOPBADSTATE, "fi_send(tcp endpoint): the endpoint is not enabled");
	REFUSED(fi_enable(ep), FI_ENOCQ, "no completion queue is bound for FI_TRANSMIT");
	SAYS("no completion queue is bound for FI_RECV");
	SAYS("no address vector is bound");
	OK(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_INJECT_MSG_SIZE, &(size_t){ 16 }, sizeof(size_t)));
}

static void transferring(void)
{
	struct fi_cq_err_entry entry = { 0 };
	char text[512];
	REFUSED(fi_inject(ep, window, 17, self), FI_EMSGSIZE, "len 17 is too large");
	REFUSED(fi_send(ep, NULL, 8, NULL, self, NULL), FI_EINVAL, "buf NULL");
	REFUSED(fi_sendmsg(ep, NULL, 0), FI_EINVAL, "msg NULL");
	REFUSED(fi_tsend(ep, window, 8, NULL, 99, 0, NULL), FI_EINVAL, "fi_addr 99 is not in the address vector");
	REFUSED(fi_barrier(ep, self, NULL), FI_ENOSYS, "no collectives");

	OK(fi_write(ep, text, 8, NULL, self, sizeof window, KEY, text));
	CHECK(fi_cq_read(cq, text, 1) == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1 && entry.err == FI_EACCES);
	CHECK(strstr(fi_cq_strerror(cq, entry.prov_errno, entry.err_data, text, sizeof text), "does not hold 8 bytes at 0x200"));
	CHECK(strstr(fi_cq_strerror(cq, entry.prov_errno, entry.err_data, NULL, 0), "fi_write(to fi_sockaddr_in://127.0.0.1:"));

	REFUSED(fi_close(&cq->fid), FI_EBUSY, "is held by endpoint #");
	REFUSED(fi_close(&domain->fid), FI_EBUSY, "memory region #");
}

/* Neither is to be taken for an array of pointers. */
static void short_addresses(void)
{
	_Alignas(8) char texts[16] = "bad\0no";
	open_objects("shm", FI_VERSION(2, 1));
	for (char *text = texts; *text; text += 4) {
		CHECK(fi_av_insert(av, text, 1, NULL, 0, NULL) == 0);
		SAYS(text);
	}
	close_objects();
}

static void parameters(void)
{
	struct fi_provider provider = { .name = "mine" };
	size_t size;
	OK(fi_param_define(&provider, "size", FI_PARAM_SIZE_T, "Up to %d.", 5));
	CHECK(fi_param_get(&provider, "size", &size) == -FI_ENODATA);
	setenv("FI_MINE_SIZE", " 64K", 1);
	CHECK(fi_param_get(&provider, "size", &size) == 0 && size == 65536);
	setenv("FI_MINE_SIZE", "plenty", 1);
	REFUSED(fi_param_get(&provider, "size", &size), FI_EINVAL, "FI_MINE_SIZE \"plenty\"");
}

int main(void)
{
	searching();
	open_objects("tcp", FI_VERSION(2, 1));
	setting_up();
	enable();
	transferring();
	parameters();
	close_objects();
	short_addresses();
}
