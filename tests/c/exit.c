/* A child sends a burst from an exit handler that it registered before it opened anything, and
 * never closes. All of it arrives, even if the child is suspended when it ends. */
#include "rig.h"
#include <sys/wait.h>
#include <unistd.h>

enum { COUNT = 100 };

static fi_addr_t parent;

static void send_burst(void)
{
	for (int i = 0; i < COUNT; i++) {
		ssize_t status;
		while ((status = fi_inject(ep, &i, sizeof i, parent)) == -FI_EAGAIN)
			fi_cq_read(cq, NULL, 0);
		OK(status);
	}
	if (getenv("SUSPENDS")[0] == '1')
		OK(rfabric_suspend(-1));
}

int main(void)
{
	int line[2], status, i, number;
	char address[sizeof name];
	OK(pipe(line));
	pid_t child = fork();
	if (!child)
		atexit(send_burst);
	open_objects(NULL, FI_VERSION(2, 1));
	enable();
	if (!child) {
		CHECK(read(line[0], address, sizeof address) == sizeof address);
		CHECK(fi_av_insert(av, address, 1, &parent, 0, NULL) == 1);
		return 0;
	}
	CHECK(write(line[1], name, sizeof name) == sizeof name);
	for (i = 0; i < COUNT; i++) {
		OK(fi_recv(ep, &number, sizeof number, NULL, FI_ADDR_UNSPEC, NULL));
		CHECK(next().len == sizeof number && number == i);
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	close_objects();
	printf("%d arrived\n", i);
}
