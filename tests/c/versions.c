/* Calls each symbol version with structs of exactly its size. AddressSanitizer does not see into the
 * library, so each struct ends where an unreadable page begins. */
#include "rig.h"
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

static const struct { const char *tag; size_t info, tx, ep, domain; } abis[] = {
	{ "FABRIC_1.0", 112, 72, 80, 120 }, { "FABRIC_1.1", 112, 72, 96, 184 }, { "FABRIC_1.2", 120, 72, 96, 184 },
	{ "FABRIC_1.3", 120, 80, 96, 192 }, { "FABRIC_1.7", 120, 80, 96, 200 }, { "FABRIC_1.8", 120, 80, 96, 208 },
	{ "FABRIC_1.9", 120, 80, 96, 224 }, { "FABRIC_1.10", 120, 80, 104, 232 },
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

/* The headers are too old to know what FABRIC_1.10 appends to a struct or a table. */
#define FI_XPU (1ull << 44)
#define WORD(start, offset) (*(uint64_t *)((char *)(start) + (offset)))
#define LAST_CALL(table) ({ \
	CHECK((table)->size == sizeof *(table) + sizeof(void *)); \
	*(int (**)(void *, void *, void *, void *, void *, void *))((table) + 1); \
})
#define REFUSES(object, call) do { \
	CHECK(LAST_CALL((object)->ops)(object, NULL, NULL, NULL, NULL, NULL) == -FI_ENOSYS); \
	SAYS(call); \
	SAYS("FI_XPU"); \
} while (0)

static void accelerators(void)
{
	struct fi_info *hints = VERSIONED(fi_dupinfo, "FABRIC_1.10")(NULL), *found;
	const struct { uint64_t *word, value; const char *says; } asks[] = {
		{ &hints->caps, FI_XPU, "caps FI_XPU" },
		{ &WORD(hints->ep_attr, 96), 8, "ep_attr.xpu_ctx" },
		{ &WORD(hints->domain_attr, 224), 2, "domain_attr.max_xpu_ctx_cnt 2" },
	};
	for (size_t i = 0; i < sizeof asks / sizeof *asks; i++) {
		*asks[i].word = asks[i].value;
		CHECK(VERSIONED(fi_getinfo, "FABRIC_1.10")(FI_VERSION(2, 6), NULL, NULL, 0, hints, &found) == -FI_ENODATA);
		SAYS(asks[i].says);
		*asks[i].word = 0;
	}
	fi_freeinfo(hints);

	struct fid_cntr *counter;
	open_objects("tcp", FI_VERSION(2, 6));
	CHECK(!WORD(info->ep_attr, 96) && !WORD(info->domain_attr, 224));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .flags = FI_XPU }, &(struct fid_cq *){ 0 }, NULL) == -FI_ENOSYS);
	SAYS("fi_cq_open: flag FI_XPU");
	CHECK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .flags = FI_XPU }, &counter, NULL) == -FI_ENOSYS);
	SAYS("fi_cntr_open: flag FI_XPU");
	CHECK(fi_endpoint2(domain, info, &(struct fid_ep *){ 0 }, FI_XPU, NULL) == -FI_ENOSYS);
	SAYS("fi_endpoint: flag FI_XPU");
	CHECK(fi_control(&mr->fid, 21, NULL) == -FI_ENOSYS);
	SAYS("FI_GET_MR_XPU_DESC");
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ 0 }, &counter, NULL));
	REFUSES(domain, "fi_xpu_ctx");
	REFUSES(av, "fi_av_lookup2");
	REFUSES(cq, "fi_cq_export_xpu");
	REFUSES(counter, "fi_cntr_export_xpu");
	REFUSES(ep, "fi_ep_export_xpu");
	OK(fi_close(&counter->fid));
	close_objects();
}

int main(int count, char **arguments)
{
	size_t i;
	if (count > 1 && !strcmp(arguments[1], "accelerators")) {
		accelerators();
		return 0;
	}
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
