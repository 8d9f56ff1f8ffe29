/* Calls each symbol version with structs of exactly its size. AddressSanitizer does not see into the
 * library, so each struct ends where an unreadable page begins. */
#include "rig.h"
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

static const struct { const char *tag; size_t info, tx, ep, domain; } abis[] = {
	{ "FABRIC_1.0", 112, 72, 80, 120 }, { "FABRIC_1.1", 112, 72, 96, 184 }, { "FABRIC_1.2", 120, 72, 96, 184 },
	{ "FABRIC_1.3", 120, 80, 96, 192 }, { "FABRIC_1.7", 120, 80, 96, 200 }, { "FABRIC_1.8", 120, 80, 96, 208 },
	{ "FABRIC_1.9", 120, 80, 96, 224 },
};

static void *at_the_edge(size_t size)
{
	size_t page = getpagesize();
	char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	OK(mprotect(pages + page, page, PROT_NONE));
	return pages + page - size;
}

#define VERSIONED(name, tag) ({ __typeof__(&name) found = dlvsym(RTLD_DEFAULT, #name, tag); CHECK(found); found; })

/* An old program's error entry is shorter, and nothing is written beyond it. */
static void error_entry(uint32_t version, size_t size)
{
	struct fi_cq_err_entry *entry = at_the_edge(size);
	open_objects("tcp", version);
	enable();
	OK(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, entry));
	OK(fi_cancel(&ep->fid, entry));
	CHECK(cq->ops->readerr(cq, entry, 0) == 1 && entry->err == FI_ECANCELED && entry->op_context == entry);
	close_objects();
}

int main(void)
{
	size_t i;
	CHECK(fi_version() == FI_VERSION(2, 6));
	for (i = 0; i < sizeof abis / sizeof *abis; i++) {
		const char *tag = abis[i].tag;
		struct fi_info *hints = at_the_edge(abis[i].info), *found, *copy;
		hints->tx_attr = at_the_edge(abis[i].tx);
		hints->rx_attr = at_the_edge(64);
		hints->ep_attr = at_the_edge(abis[i].ep);
		hints->domain_attr = at_the_edge(abis[i].domain);
		hints->fabric_attr = at_the_edge(32);
		hints->fabric_attr->prov_name = "tcp";
		hints->tx_attr->inject_size = 100;

		CHECK((copy = VERSIONED(fi_dupinfo, tag)(hints)) && copy->tx_attr->inject_size == 100);
		OK(VERSIONED(fi_getinfo, tag)(FI_VERSION(1, 4), NULL, NULL, 0, hints, &found));
		OK(VERSIONED(fi_fabric, i ? "FABRIC_1.1" : tag)(found->fabric_attr, &fabric, NULL));
		OK(fi_domain(fabric, found, &domain, NULL));
		OK(fi_close(&domain->fid));
		OK(fi_close(&fabric->fid));
		VERSIONED(fi_freeinfo, tag)(copy);
		VERSIONED(fi_freeinfo, tag)(found);

		/* A field that came with a later version is read from that version on. */
		if (abis[i].domain >= 200) {
			hints->domain_attr->max_ep_auth_key = 5;
			CHECK(VERSIONED(fi_getinfo, tag)(FI_VERSION(2, 1), NULL, NULL, 0, hints, &found) == -FI_ENODATA);
			SAYS("max_ep_auth_key 5");
		}
	}
	error_entry(FI_VERSION(1, 4), 72);
	error_entry(FI_VERSION(1, 19), 80);
	error_entry(FI_VERSION(1, 20), 88);
	printf("%zu versions\n", i);
}
