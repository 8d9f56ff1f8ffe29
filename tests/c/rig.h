/* One endpoint that sends to itself, and the checks that the test programs share. */
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rfabric.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "%s:%d: not true: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, rfabric_last_error()); \
		exit(1); \
	} \
} while (0)
#define OK(call) CHECK((call) == 0)
#define SAYS(text) CHECK(strstr(rfabric_last_error(), text))

enum { KEY = 7 };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;
static fi_addr_t self;
static char name[256];
static uint64_t window[64];
static uint64_t wanted_caps;
static int chosen_mr_mode;

/* Opens everything, up to an endpoint that is not bound. */
static inline void open_objects(const char *provider, uint32_t version)
{
	struct fi_info *hints = fi_allocinfo();
	hints->fabric_attr->prov_name = provider ? strdup(provider) : NULL;
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = wanted_caps;
	hints->domain_attr->mr_mode = FI_MR_ALLOCATED;
	OK(fi_getinfo(version, NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	info->domain_attr->mr_mode |= chosen_mr_mode;
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD }, &cq, NULL));
	OK(fi_mr_reg(domain, window, sizeof window, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
}

static inline void enable(void)
{
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	OK(fi_getname(&ep->fid, name, &(size_t){ sizeof name }));
	CHECK(fi_av_insert(av, name, 1, &self, 0, NULL) == 1);
}

static inline void close_objects(void)
{
	struct fid *objects[] = { &ep->fid, &mr->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid };
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		OK(fi_close(objects[i]));
	fi_freeinfo(info);
}

static inline struct fi_cq_tagged_entry next(void)
{
	struct fi_cq_tagged_entry entry;
	CHECK(fi_cq_sread(cq, &entry, 1, NULL, 20000) == 1);
	return entry;
}
