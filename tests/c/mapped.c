/* Which regions of a C program a peer maps, and that a counter which is bound late sees every write.
 * usage: mapped PROVIDER */
#include "rig.h"
#include <sys/mman.h>

enum { LEN = 4096, WRITES = 2000, SHARED_KEY = KEY + 1 };

static int shared_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];
	int count = 0;
	while (fgets(line, sizeof line, maps))
		count += strstr(line, "/dev/zero (deleted)") != NULL;
	fclose(maps);
	return count;
}

static void write_all(struct fid_ep *initiator, fi_addr_t target, const volatile uint64_t *memory)
{
	for (uint64_t value = 1; value <= WRITES; value++) {
		struct fi_cq_tagged_entry done;
		OK(fi_write(initiator, &value, sizeof value, NULL, target, 0, SHARED_KEY, NULL));
		CHECK(fi_cq_sread(cq, &done, 1, NULL, 60000) == 1);
		CHECK(*memory == value);
		/* A sleep has the endpoints look at their sockets. */
		if (value % 100 == 0)
			CHECK(fi_cq_sread(cq, &done, 1, NULL, 2) == -FI_EAGAIN);
	}
}

static void run(const char *provider, int mode, int is_mapped)
{
	struct fid_ep *initiator;
	struct fid_mr *shared;
	struct fid_cntr *writes;
	wanted_caps = FI_RMA | FI_RMA_EVENT;
	chosen_mr_mode = mode;
	open_objects(provider, FI_VERSION(1, 17));
	enable();
	initiator = ep;
	OK(fi_endpoint(domain, info, &ep, NULL));
	enable();

	uint64_t *memory = mmap(NULL, LEN, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int before = shared_mappings();
	OK(fi_mr_reg(domain, memory, LEN, FI_REMOTE_WRITE, 0, SHARED_KEY, 0, &shared, NULL));
	write_all(initiator, self, memory);
	CHECK(shared_mappings() == before + is_mapped);

	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .events = FI_CNTR_EVENTS_COMP }, &writes, NULL));
	OK(fi_ep_bind(ep, &writes->fid, FI_REMOTE_WRITE));
	write_all(initiator, self, memory);
	CHECK(fi_cntr_read(writes) == WRITES);

	OK(fi_close(&initiator->fid));
	OK(fi_close(&shared->fid));
	OK(fi_close(&ep->fid));
	OK(fi_close(&writes->fid));
	OK(fi_endpoint(domain, info, &ep, NULL));
	close_objects();
	CHECK(shared_mappings() == before);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	run(argv[1], FI_MR_ALLOCATED, 1);
	run(argv[1], 0, 0);
	run(argv[1], FI_MR_ALLOCATED | FI_MR_MMU_NOTIFY, 0);
}
