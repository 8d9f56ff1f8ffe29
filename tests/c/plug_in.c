/* A plug-in for upstream libfabric that stands in for a device's provider NAME, and has that library's tcp move the data.
 * Like upstream's own layers, it gets there by calling fi_getinfo and fi_fabric. */
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <rdma/providers/fi_prov.h>
#include <stdlib.h>
#include <string.h>

/* Upstream's private flags: no layer above it, and even if FI_PROVIDER hides it. */
#define CORE_AND_HIDDEN (3ull << 59)

static int getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
		   struct fi_info **found)
{
	struct fi_info *for_tcp = fi_dupinfo(hints);
	free(for_tcp->fabric_attr->prov_name);
	for_tcp->fabric_attr->prov_name = strdup("tcp");
#ifdef ONLY_CONNECTED
	if (!for_tcp->ep_attr)
		for_tcp->ep_attr = calloc(1, sizeof *for_tcp->ep_attr);
	if (for_tcp->ep_attr->type != FI_EP_MSG && for_tcp->ep_attr->type != FI_EP_UNSPEC)
		return fi_freeinfo(for_tcp), -FI_ENODATA;
	for_tcp->ep_attr->type = FI_EP_MSG;
#endif
	int status = fi_getinfo(version, node, service, flags | CORE_AND_HIDDEN, for_tcp, found);
	fi_freeinfo(for_tcp);
	for (struct fi_info *entry = status ? NULL : *found; entry; entry = entry->next) {
		free(entry->fabric_attr->prov_name);
		entry->fabric_attr->prov_name = NULL;
	}
	return status;
}

#ifdef ONE_FABRIC
/* As psm2 and psm3 do, it gives every caller the same fabric. */
static int close_fabric(struct fid *fabric)
{
	return (void)fabric, 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	static struct fi_ops ops = { .size = sizeof ops, .close = close_fabric };
	static struct fid_fabric only = { .fid = { .fclass = FI_CLASS_FABRIC, .ops = &ops } };
	*fabric = &only;
	return (void)attr, (void)context, 0;
}
#else
static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	struct fi_fabric_attr of_tcp = *attr;
	of_tcp.prov_name = "tcp";
	return fi_fabric(&of_tcp, fabric, context);
}
#endif

static struct fi_provider provider = {
	.name = NAME, .version = FI_VERSION(1, 0), .fi_version = FI_VERSION(2, 6), .getinfo = getinfo, .fabric = open_fabric,
};

struct fi_provider *fi_prov_ini(void)
{
	fi_param_define(&provider, "stand_in", FI_PARAM_BOOL, "Shows that the plug-in's settings reach its library.");
	return &provider;
}
