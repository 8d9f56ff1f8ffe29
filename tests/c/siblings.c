/* One thread is held in the middle of a send, with whatever locks that takes. Another must get on as if alone, on
 * other contexts of the same scalable endpoints, or on another connection of the same listener and domain.
 * usage: siblings contexts|connections */
#include "held.h"

static struct couple couples[2];

static void open_domain(enum fi_ep_type type, size_t contexts)
{
	struct fi_info *hints = fi_allocinfo();
	hints->ep_attr->type = type;
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = contexts;
	hints->caps = FI_TAGGED | (contexts > 1 ? FI_NAMED_RX_CTX : 0);
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	for (int i = 0; i < 4; i++)
		OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &couples[i / 2].cq[i % 2], NULL));
}

static void open_contexts(void)
{
	open_domain(FI_EP_RDM, 2);
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE, .rx_ctx_bits = 1 }, &av, NULL));
	for (int side = 0; side < 2; side++) {
		OK(fi_scalable_ep(domain, info, &ep, NULL));
		OK(fi_scalable_ep_bind(ep, &av->fid, 0));
		OK(fi_enable(ep));
		OK(fi_getname(&ep->fid, name, &(size_t){ sizeof name }));
		CHECK(fi_av_insert(av, name, 1, &self, 0, NULL) == 1);
		for (int index = 0; index < 2; index++) {
			struct couple *couple = &couples[index];
			OK(fi_tx_context(ep, index, NULL, &couple->ep[side], NULL));
			OK(fi_rx_context(ep, index, NULL, &couple->receiver[side], NULL));
			OK(fi_ep_bind(couple->ep[side], &couple->cq[side]->fid, FI_TRANSMIT));
			OK(fi_ep_bind(couple->receiver[side], &couple->cq[side]->fid, FI_RECV));
			OK(fi_enable(couple->ep[side]));
			OK(fi_enable(couple->receiver[side]));
			couple->address[side] = fi_rx_addr(self, index, 1);
		}
	}
}

static struct fi_info *await(struct fid_eq *eq, uint32_t wanted)
{
	uint32_t event;
	struct fi_eq_cm_entry entry;
	CHECK(fi_eq_sread(eq, &event, &entry, sizeof entry, 20000, 0) == sizeof entry && event == wanted);
	return entry.info;
}

static void open_connections(void)
{
	struct fid_eq *eq;
	struct fid_pep *listener;
	open_domain(FI_EP_MSG, 1);
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_passive_ep(fabric, info, &listener, NULL));
	OK(fi_pep_bind(listener, &eq->fid, 0));
	OK(fi_listen(listener));
	OK(fi_getname(&listener->fid, name, &(size_t){ sizeof name }));
	for (struct couple *couple = couples; couple < couples + 2; couple++) {
		for (int side = 0; side < 2; side++) {
			OK(fi_endpoint(domain, side ? await(eq, FI_CONNREQ) : info, &couple->ep[side], NULL));
			OK(fi_ep_bind(couple->ep[side], &eq->fid, 0));
			OK(fi_ep_bind(couple->ep[side], &couple->cq[side]->fid, FI_TRANSMIT | FI_RECV));
			OK(side ? fi_accept(couple->ep[side], NULL, 0) : fi_connect(couple->ep[side], name, NULL, 0));
			couple->receiver[side] = couple->ep[side];
		}
		await(eq, FI_CONNECTED);
		await(eq, FI_CONNECTED);
	}
}

static int held_couple, held_side;

static void *send_from_the_page(void *page)
{
	pass(&couples[held_couple], held_side, page, 8, 1);
	return NULL;
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	(strcmp(argv[1], "contexts") ? open_connections : open_contexts)();
	for (int i = 0; i < 400; i++)
		pass(&couples[i & 1], i >> 1 & 1, "warm", 5, 1);
	for (held_couple = 0; held_couple < 2; held_couple++)
		for (held_side = 0; held_side < 2; held_side++) {
			hold(send_from_the_page);
			for (int i = 0; i < 1000; i++)
				pass(&couples[!held_couple], i & 1, "ours", 5, 1);
			release();
		}
	puts("done");
}
