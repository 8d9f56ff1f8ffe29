/* Two endpoints of the rig's domain and address vector, with a queue each, that trade tagged messages. */
#include "rig.h"

struct couple {
	struct fid_ep *ep[2], *receiver[2];
	struct fid_cq *cq[2];
	fi_addr_t address[2];
};

static inline void open_couple(struct couple *couple)
{
	for (int side = 0; side < 2; side++) {
		OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &couple->cq[side], NULL));
		OK(fi_endpoint(domain, info, &couple->ep[side], NULL));
		OK(fi_ep_bind(couple->ep[side], &av->fid, 0));
		OK(fi_ep_bind(couple->ep[side], &couple->cq[side]->fid, FI_TRANSMIT | FI_RECV));
		OK(fi_enable(couple->ep[side]));
		couple->receiver[side] = couple->ep[side];
		OK(fi_getname(&couple->ep[side]->fid, name, &(size_t){ sizeof name }));
		CHECK(fi_av_insert(av, name, 1, &couple->address[side], 0, NULL) == 1);
	}
}

/* Passes `len` bytes from one side to the other, with the receive posted before or after they arrive. */
static inline void pass(struct couple *couple, int from, const void *bytes, size_t len, int is_expected)
{
	char arrived[256];
	struct fi_cq_tagged_entry entry;
	int to = !from, completions = 0;
	if (is_expected)
		OK(fi_trecv(couple->receiver[to], arrived, len, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	OK(fi_tsend(couple->ep[from], bytes, len, NULL, couple->address[to], 1, NULL));
	if (!is_expected) {
		completions += fi_cq_read(couple->cq[from], &entry, 1) == 1;
		CHECK(fi_cq_read(couple->cq[to], &entry, 1) == -FI_EAGAIN);
		OK(fi_trecv(couple->receiver[to], arrived, len, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	}
	for (int side = from; completions < 2; side = !side) {
		ssize_t count = fi_cq_read(couple->cq[side], &entry, 1);
		CHECK(count == 1 || count == -FI_EAGAIN);
		completions += count == 1;
	}
	CHECK(!memcmp(arrived, bytes, len));
}
