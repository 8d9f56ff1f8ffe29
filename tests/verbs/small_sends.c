/* Sends and writes 8 bytes to a second endpoint, one at a time, for callgrind to count the measured functions. */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
		exit(1); \
	} \
} while (0)

enum { WARM_UP = 64, MEASURED = 512 };

static struct fid_ep *ep[2];
static struct fid_cq *cq[2];
static fi_addr_t address[2];
static uint64_t word, room, key, base;

__attribute__((noipa)) static ssize_t measured_send(void)
{
	return fi_tsend(ep[0], &word, sizeof word, NULL, address[1], 1, NULL);
}

__attribute__((noipa)) static ssize_t measured_inject(void)
{
	return fi_tinject(ep[0], &word, sizeof word, address[1], 1);
}

__attribute__((noipa)) static ssize_t measured_write(void)
{
	return fi_write(ep[0], &word, sizeof word, NULL, address[1], base, key, NULL);
}

static int completes(int side)
{
	struct fi_cq_entry entry;
	ssize_t count = fi_cq_read(cq[side], &entry, 1);
	CHECK(count == 1 || count == -FI_EAGAIN);
	return count == 1;
}

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	hints->caps = FI_TAGGED | FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
	hints->domain_attr->name = strdup("rxe0");
	hints->fabric_attr->prov_name = strdup("verbs;ofi_rxm");
	CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) == 0);

	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL) == 0 && fi_domain(fabric, info, &domain, NULL) == 0);
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL) == 0);
	for (int i = 0; i < 2; i++) {
		char name[64];
		CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq[i], NULL) == 0);
		CHECK(fi_endpoint(domain, info, &ep[i], NULL) == 0 && fi_ep_bind(ep[i], &av->fid, 0) == 0);
		CHECK(fi_ep_bind(ep[i], &cq[i]->fid, FI_TRANSMIT | FI_RECV) == 0 && fi_enable(ep[i]) == 0);
		CHECK(fi_getname(&ep[i]->fid, name, &(size_t){ sizeof name }) == 0);
		CHECK(fi_av_insert(av, name, 1, &address[i], 0, NULL) == 1);
	}

	for (word = 0; word < WARM_UP + 2 * MEASURED; word++) {
		int due = word < WARM_UP + MEASURED ? 2 : 1;
		CHECK(fi_trecv(ep[1], &room, sizeof room, NULL, FI_ADDR_UNSPEC, 1, 0, NULL) == 0);
		if (word >= WARM_UP)
			CHECK((due == 2 ? measured_send() : measured_inject()) == 0);
		else
			while (fi_tsend(ep[0], &word, sizeof word, NULL, address[1], 1, NULL) == -FI_EAGAIN)
				CHECK(!completes(0) && !completes(1));
		while (due > 0)
			due -= completes(0) + completes(1);
		CHECK(room == word);
	}

	struct fid_mr *mr;
	CHECK(fi_mr_reg(domain, &room, sizeof room, FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL) == 0);
	key = fi_mr_key(mr);
	base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)&room : 0;
	for (word = 0; word < WARM_UP + MEASURED; word++) {
		CHECK((word < WARM_UP ? fi_write(ep[0], &word, sizeof word, NULL, address[1], base, key, NULL) : measured_write()) == 0);
		while (!completes(0))
			CHECK(!completes(1));
		CHECK(*(volatile uint64_t *)&room == word);
	}
	printf("%d\n", MEASURED);
	return 0;
}
