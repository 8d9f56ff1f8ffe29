/* fi_info.nic through every call that touches it. The host is tests/c/nic-host's. */
#include "rig.h"
#include <dlfcn.h>

/* What MPICH may deal its ranks out over: each link that is not down and has a PCI address. */
static void print_choices(const char *provider, const char *interface)
{
	struct fi_info *hints = fi_allocinfo(), *list;
	hints->fabric_attr->prov_name = strdup(provider);
	hints->domain_attr->name = interface ? strdup(interface) : NULL;
	hints->ep_attr->type = FI_EP_RDM;
	hints->addr_format = FI_SOCKADDR_IN;
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &list));
	printf("%s:", provider);
	/* The same answers follow under the names of upstream's layers. */
	for (struct fi_info *it = list; it && !strcmp(it->fabric_attr->prov_name, provider); it = it->next) {
		CHECK(it->nic->fid.fclass == FI_CLASS_NIC && !strcmp(it->nic->device_attr->name, it->domain_attr->name));
		CHECK(it->nic->link_attr->state == FI_LINK_UP);
		if (it->nic->bus_attr->bus_type == FI_BUS_PCI)
			printf(" %s@%x", it->domain_attr->name, it->nic->bus_attr->attr.pci.bus_id);
	}
	puts("");
	fi_freeinfo(list);
	fi_freeinfo(hints);
}

int main(void)
{
	static const char *tags[] = { "1.0", "1.1", "1.2", "1.3", "1.7", "1.8", "1.9" };
	struct fi_info *list, *copy, *again;
	struct fid_nic *nic;
	char text[1024], *whole;

	print_choices("tcp", NULL);
	print_choices("auto", NULL);
	print_choices("tcp", "slow");

	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, NULL, &list));
	for (size_t i = 0; i < sizeof tags / sizeof *tags; i++) {
		snprintf(text, sizeof text, "FABRIC_%s", tags[i]);
		__typeof__(&fi_dupinfo) duplicate = dlvsym(RTLD_DEFAULT, "fi_dupinfo", text);
		__typeof__(&fi_freeinfo) release = dlvsym(RTLD_DEFAULT, "fi_freeinfo", text);
		/* The field came with 1.2. */
		CHECK((copy = duplicate(list)) && !copy->nic == (i < 2) && copy->nic != list->nic);
		release(copy);
	}
	CHECK((copy = fi_dupinfo(list)));
	fi_freeinfo(list);

	OK(fi_control(&copy->nic->fid, FI_DUP, &nic));
	CHECK(fi_control(&nic->fid, FI_DUP, NULL) == -FI_EINVAL && fi_control(&nic->fid, FI_ENABLE, NULL) == -FI_ENOSYS);
	CHECK(fi_open_ops(&nic->fid, "any", 0, (void **)&whole, NULL) == -FI_ENOSYS);
	OK(fi_close(&copy->nic->fid));
	copy->nic = nic;
	fputs(fi_tostr_r(text, sizeof text, nic, FI_TYPE_FID), stdout);
	CHECK(strstr(fi_tostr(copy, FI_TYPE_INFO), text));
	strcpy(whole = malloc(10), "a");
	OK(nic->fid.ops->tostr(&nic->fid, whole, 10));
	CHECK(!strcmp(whole, "a    nic:"));
	free(whole);

	/* A program may replace or drop any part, and the nic of hints chooses nothing. */
	free(nic->device_attr->name);
	nic->device_attr->name = strdup("another");
	free(nic->bus_attr);
	nic->bus_attr = NULL;
	CHECK((again = fi_dupinfo(copy)) && !again->nic->bus_attr && strstr(fi_tostr(again, FI_TYPE_INFO), "name: another"));
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, again, &list));
	CHECK(!strcmp(list->nic->device_attr->name, "left"));
	OK(fi_fabric(again->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, again, &domain, NULL));
	OK(fi_close(&domain->fid));
	OK(fi_close(&fabric->fid));
	fi_freeinfo(list);
	fi_freeinfo(again);
	fi_freeinfo(copy);
}
