/* What a step costs with DEPTH entries in an endpoint's queues.
 * usage: depth PROVIDER cancel|masks DEPTH      prints ns
 *   cancel  cancelling the newest receive
 *   masks   a message to itself that matches the newest receive, among 17 ignore masks */
#include "pair.h"
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#define OK(call) do { long r_ = (call); if (r_ < 0) DIE("%s: %s", #call, fi_strerror(-r_)); } while (0)

enum { MASKS = 17, STEPS = 200000 };

int main(int argc, char **argv)
{
	size_t depth = argc == 4 ? atol(argv[3]) : 0;
	if (!depth || depth > STEPS)
		DIE("usage: depth PROVIDER cancel|masks DEPTH");
	int cancels = !strcmp(argv[2], "cancel");
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t self;
	char name[256], *contexts = malloc(depth);
	hints->fabric_attr->prov_name = strdup(argv[1]);
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_TAGGED;
	hints->rx_attr->size = depth;
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	OK(fi_getname(&ep->fid, name, &(size_t){ sizeof name }));
	OK(fi_av_insert(av, name, 1, &self, 0, NULL));
	pin();

	double began = now();
	for (size_t round = 0; round < STEPS / depth; round++) {
		for (size_t i = 0; i < depth; i++)
			OK(fi_trecv(ep, name, 8, NULL, FI_ADDR_UNSPEC, i << 8, i % MASKS, contexts + i));
		for (size_t i = depth; i--;) {
			struct fi_cq_err_entry entry = { 0 };
			OK(cancels ? fi_cancel(&ep->fid, contexts + i) : fi_tinject(ep, NULL, 0, self, i << 8));
			long status;
			while ((status = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN);
			OK(cancels ? fi_cq_readerr(cq, &entry, 0) : status);
			if (entry.op_context != contexts + i)
				DIE("the wrong receive has ended");
		}
	}
	printf("%.1f\n", (now() - began) * 1e9 / (STEPS / depth * depth));
}
