/* A server enables an endpoint for a caller, which may move that to another worker, and then turns it away. */
#include "rig.h"

static struct fid_eq *eqs[2];
static struct fid_cq *cqs[2];

static struct fi_info *await(int side, uint32_t wanted)
{
	uint32_t event;
	struct fi_eq_cm_entry entry;
	CHECK(fi_eq_sread(eqs[side], &event, &entry, sizeof entry, 20000, 0) == sizeof entry && event == wanted);
	return entry.info;
}

static struct fid_ep *enabled(int side, struct fi_info *from)
{
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ 0 }, &cqs[side], NULL));
	OK(fi_endpoint(domain, from, &ep, NULL));
	OK(fi_ep_bind(ep, &eqs[side]->fid, 0));
	OK(fi_ep_bind(ep, &cqs[side]->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	return ep;
}

int main(void)
{
	struct fid_pep *listener;
	struct fi_info *hints = fi_allocinfo();
	hints->ep_attr->type = FI_EP_MSG;
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	for (int side = 0; side < 2; side++)
		OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eqs[side], NULL));
	OK(fi_passive_ep(fabric, info, &listener, NULL));
	OK(fi_pep_bind(listener, &eqs[1]->fid, 0));
	OK(fi_listen(listener));
	OK(fi_getname(&listener->fid, name, &(size_t){ sizeof name }));

	/* This connection takes the first worker. */
	OK(fi_connect(enabled(0, info), name, NULL, 0));
	OK(fi_accept(enabled(1, await(1, FI_CONNREQ)), NULL, 0));
	await(0, FI_CONNECTED);
	await(1, FI_CONNECTED);

	for (int round = 0; round < 100; round++) {
		int rejects = round % 2;
		struct fid_ep *client = enabled(0, info);
		OK(fi_connect(client, name, NULL, 0));
		struct fi_info *request = await(1, FI_CONNREQ);
		struct fid_ep *server = enabled(1, request);
		OK(rejects ? fi_reject(listener, request->handle, "why", 4) : fi_shutdown(server, 0));
		if (!rejects)
			await(1, FI_SHUTDOWN);
		OK(fi_close(&server->fid));

		struct fi_eq_cm_entry entry;
		struct fi_eq_err_entry error = { 0 };
		CHECK(fi_eq_sread(eqs[0], &(uint32_t){ 0 }, &entry, sizeof entry, 20000, 0) == -FI_EAVAIL);
		CHECK(fi_eq_readerr(eqs[0], &error, 0) > 0 && error.err == FI_ECONNREFUSED);
		CHECK(rejects ? error.err_data_size == 4 && !strcmp(error.err_data, "why") : !error.err_data_size);
		OK(fi_close(&client->fid));
		for (int side = 0; side < 2; side++)
			OK(fi_close(&cqs[side]->fid));
		fi_freeinfo(request);
	}
	puts("done");
}
