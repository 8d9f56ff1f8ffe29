/* What only C can get wrong or reach: the six faults of fi_mr_reg, and the domain operations. */
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
		exit(1); \
	} \
} while (0)
#define OK(call) CHECK((call) == 0)

/* libfabric 2 no longer ships fi_ext_gni.h. */
enum { RMA_RDMA_THRESHOLD = 1, MR_CACHE = 15, XPMEM_ENABLE = 20 };
struct fi_gni_ops_domain {
	int (*set_val)(struct fid *fid, unsigned t, void *val);
	int (*get_val)(struct fid *fid, unsigned t, void *val);
	int (*flush_cache)(struct fid *fid);
};

static void use_domain_operations(struct fid *domain, struct fid *fabric)
{
	struct fi_gni_ops_domain *ops;
	uint32_t value = 0;
	const char *policy = "udreg";

	CHECK(fi_open_ops(fabric, "domain ops 1", 0, (void **)&ops, NULL) == -FI_ENOSYS);
	CHECK(fi_open_ops(domain, "domain ops 2", 0, (void **)&ops, NULL) == -FI_ENOSYS);
	OK(fi_open_ops(domain, "domain ops 1", 0, (void **)&ops, NULL));
	CHECK(ops->get_val(domain, RMA_RDMA_THRESHOLD, &value) == 0 && value == 8192);
	OK(ops->set_val(domain, RMA_RDMA_THRESHOLD, &(uint32_t){ 1024 }));
	CHECK(ops->get_val(domain, RMA_RDMA_THRESHOLD, &value) == 0 && value == 1024);
	OK(ops->set_val(domain, MR_CACHE, &policy));
	policy = "large";
	CHECK(ops->set_val(domain, MR_CACHE, &policy) == -FI_EINVAL);
	CHECK(ops->get_val(domain, MR_CACHE, &policy) == 0 && !strcmp(policy, "udreg"));
	CHECK(ops->set_val(domain, XPMEM_ENABLE, &value) == -FI_ENOSYS);
	CHECK(ops->get_val(domain, RMA_RDMA_THRESHOLD, NULL) == -FI_EINVAL);
	CHECK(ops->flush_cache(fabric) == -FI_EINVAL);
	OK(ops->flush_cache(domain));
}

static void register_wrongly(struct fid_domain *domain, struct fid *fabric)
{
	static char buf[64];
	struct fid_mr *mr;

	CHECK(fi_mr_reg(domain, buf, sizeof buf, FI_SEND, 8, 0, 0, &mr, NULL) == -FI_EINVAL);
	CHECK(fi_mr_reg(domain, NULL, sizeof buf, FI_SEND, 0, 0, 0, &mr, NULL) == -FI_EINVAL);
	CHECK(fi_mr_reg(domain, buf, sizeof buf, FI_SEND, 0, 0, 0, NULL, NULL) == -FI_EINVAL);
	CHECK(fi_mr_reg(domain, buf, sizeof buf, 0, 0, 0, 0, &mr, NULL) == -FI_EINVAL);
	CHECK(fi_mr_reg(domain, buf, sizeof buf, FI_SEND | FI_MULTI_RECV, 0, 0, 0, &mr, NULL) == -FI_EINVAL);
	CHECK(domain->mr->reg(fabric, buf, sizeof buf, FI_SEND, 0, 0, 0, &mr, NULL) == -FI_EINVAL);
	OK(fi_mr_reg(domain, buf, sizeof buf, FI_SEND, 0, 0, 0, &mr, NULL));
	OK(fi_close(&mr->fid));
}

int main(int argc, char **argv)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;

	CHECK(argc == 2);
	hints->fabric_attr->prov_name = strdup("gni");
	hints->domain_attr->mr_mode = 1; /* FI_MR_BASIC, which the headers now warn about. */
	OK(fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	if (!strcmp(argv[1], "register"))
		register_wrongly(domain, &fabric->fid);
	else
		use_domain_operations(&domain->fid, &fabric->fid);
	OK(fi_close(&domain->fid));
	OK(fi_close(&fabric->fid));
	return 0;
}
