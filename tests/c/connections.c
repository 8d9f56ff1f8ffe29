/* Connections: requests, rejections, acceptances and their ends, with the memory that C must free. */
#include "rig.h"

static struct fid_eq *eq;
static struct { struct fi_eq_cm_entry entry; char data[64]; } event;

/* Waits for an event of this kind about `subject`, and returns the length of its data. */
static size_t expect(uint32_t kind, struct fid *subject)
{
	uint32_t found;
	ssize_t len = fi_eq_sread(eq, &found, &event, sizeof event, 20000, 0);
	CHECK(len >= (ssize_t)sizeof event.entry && found == kind && event.entry.fid == subject);
	return len - sizeof event.entry;
}

static struct fid_ep *open_bound(struct fi_info *description, struct fid_eq *events)
{
	struct fid_ep *opened;
	OK(fi_endpoint(domain, description, &opened, &eq));
	OK(fi_ep_bind(opened, &events->fid, 0));
	OK(fi_ep_bind(opened, &cq->fid, FI_TRANSMIT | FI_RECV));
	return opened;
}

int main(void)
{
	struct fi_info *hints = fi_allocinfo();
	hints->ep_attr->type = FI_EP_MSG;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	struct fid_pep *pep;
	struct fid_eq *callers;
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_FD }, &callers, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD }, &cq, NULL));
	OK(fi_passive_ep(fabric, info, &pep, NULL));
	OK(fi_pep_bind(pep, &eq->fid, 0));
	OK(fi_listen(pep));
	size_t name_len = sizeof name;
	OK(fi_getname(&pep->fid, name, &name_len));

	struct fid_ep *caller = open_bound(info, callers);
	OK(fi_connect(caller, name, "knock", 5));
	CHECK(expect(FI_CONNREQ, &pep->fid) == 5 && !memcmp(event.data, "knock", 5));
	OK(fi_reject(pep, event.entry.info->handle, "busy", 4));
	fi_freeinfo(event.entry.info);
	uint32_t kind;
	struct fi_eq_err_entry failure = { 0 };
	CHECK(fi_eq_sread(callers, &kind, &event, sizeof event, 20000, 0) == -FI_EAVAIL);
	CHECK(fi_eq_readerr(callers, &failure, 0) == sizeof failure && failure.err == FI_ECONNREFUSED);
	CHECK(failure.fid == &caller->fid && failure.context == &eq);
	CHECK(failure.err_data_size == 4 && !memcmp(failure.err_data, "busy", 4));
	CHECK(strstr(fi_eq_strerror(callers, failure.prov_errno, failure.err_data, NULL, 0), "has rejected"));
	OK(fi_close(&caller->fid));

	caller = open_bound(info, callers);
	OK(fi_connect(caller, name, NULL, 0));
	CHECK(expect(FI_CONNREQ, &pep->fid) == 0);
	ep = open_bound(event.entry.info, eq);
	fi_freeinfo(event.entry.info);
	OK(fi_accept(ep, "welcome", 7));
	expect(FI_CONNECTED, &ep->fid);
	CHECK(fi_eq_sread(callers, &kind, &event, sizeof event, 20000, 0) == sizeof event.entry + 7);
	CHECK(kind == FI_CONNECTED && !memcmp(event.data, "welcome", 7));
	char peer[256], room[8];
	size_t peer_len = sizeof peer;
	OK(fi_getpeer(caller, peer, &peer_len));
	CHECK(peer_len == name_len && !memcmp(peer, name, name_len));
	OK(fi_recv(ep, room, sizeof room, NULL, 0, room));
	OK(fi_inject(caller, "hello", 6, 0));
	CHECK(next().op_context == room && !strcmp(room, "hello"));
	OK(fi_shutdown(caller, 0));
	expect(FI_SHUTDOWN, &ep->fid);
	OK(fi_close(&caller->fid));

	/* A request that is never answered goes with its listener. */
	caller = open_bound(info, callers);
	OK(fi_connect(caller, name, NULL, 0));
	expect(FI_CONNREQ, &pep->fid);
	fi_freeinfo(event.entry.info);
	struct fid *objects[] = { &pep->fid, &caller->fid, &ep->fid, &cq->fid, &callers->fid, &eq->fid, &domain->fid, &fabric->fid };
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		OK(fi_close(objects[i]));
	fi_freeinfo(info);
	puts("done");
}
