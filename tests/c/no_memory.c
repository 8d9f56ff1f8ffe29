/* With its address space used up, a process carries on with what is under way, is refused more with the
 * cause, and is whole again once there is memory. A child floods it meanwhile. */
#include "rig.h"
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FLOOD = 20000, LEN = 1000, WANTED = 2, MOST = 1 << 22 };

static struct { int number; char rest[LEN - sizeof(int)]; } message;
static void **hoard;

static void use_up_memory(void)
{
	struct rlimit limit;
	long pages;
	FILE *statm = fopen("/proc/self/statm", "r");
	CHECK(statm && fscanf(statm, "%ld", &pages) == 1 && !fclose(statm));
	OK(getrlimit(RLIMIT_AS, &limit));
	limit.rlim_cur = pages * sysconf(_SC_PAGESIZE) + (64 << 20);
	OK(setrlimit(RLIMIT_AS, &limit));
	for (size_t len = 1 << 20; len >= sizeof *hoard; len /= 2)
		for (void **block; (block = malloc(len)); hoard = block)
			*block = hoard;
}

static void free_memory(void)
{
	struct rlimit limit;
	OK(getrlimit(RLIMIT_AS, &limit));
	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ limit.rlim_max, limit.rlim_max }));
	for (void **next; hoard; hoard = next)
		next = *hoard, free(hoard);
}

static void flood(fi_addr_t parent, int line)
{
	char go;
	OK(fi_tsend(ep, NULL, 0, NULL, parent, 0, NULL));
	next();
	OK(fi_trecv(ep, NULL, 0, NULL, parent, 0, 0, NULL));
	next();
	CHECK(read(line, &go, 1) == 1);
	for (message.number = 0; message.number <= FLOOD; message.number++) {
		ssize_t status;
		while ((status = fi_tinject(ep, &message, LEN, parent, message.number < FLOOD ? 1 : WANTED)) == -FI_EAGAIN)
			fi_cq_read(cq, NULL, 0);
		OK(status);
	}
	OK(fi_trecv(ep, NULL, 0, NULL, parent, 0, 0, NULL));
	next();
}

int main(void)
{
	int down[2], up[2], status, accepted;
	char address[sizeof name];
	fi_addr_t other;
	struct fid_cq *another;
	OK(pipe(down) || pipe(up));
	pid_t child = fork();
	open_objects(NULL, FI_VERSION(2, 1));
	enable();
	CHECK(write(child ? down[1] : up[1], name, sizeof name) == sizeof name);
	CHECK(read(child ? up[0] : down[0], address, sizeof address) == sizeof address);
	CHECK(fi_av_insert(av, address, 1, &other, 0, NULL) == 1);
	if (!child)
		return flood(other, down[0]), 0;

	OK(fi_trecv(ep, NULL, 0, NULL, other, 0, 0, NULL));
	next();
	OK(fi_tsend(ep, NULL, 0, NULL, other, 0, NULL));
	next();
	OK(fi_trecv(ep, &message, LEN, NULL, other, WANTED, 0, NULL));
	use_up_memory();
	CHECK(write(down[1], "", 1) == 1);
	CHECK(next().tag == WANTED && message.number == FLOOD);

	/* Nobody reads these messages or their completions. */
	for (accepted = 0; accepted < MOST && !(status = fi_send(ep, NULL, 0, NULL, self, NULL)); accepted++)
		;
	CHECK(status == -FI_ENOMEM);
	SAYS("the system has no memory");
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ 0 }, &another, NULL) == -FI_ENOMEM);
	SAYS("ulimit -v");
	for (; accepted > 0; accepted--)
		CHECK(next().flags & FI_SEND);

	free_memory();
	for (int number = 0; number < FLOOD; number++) {
		OK(fi_trecv(ep, &message, LEN, NULL, other, 1, 0, NULL));
		CHECK(next().len == LEN && message.number == number);
	}
	OK(fi_tsend(ep, NULL, 0, NULL, other, 0, NULL));
	next();
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	close_objects();
	puts("done");
}
