/* One thread is held in the middle of a send, with whatever locks that takes. Another, whose endpoints are of the same
 * domain and address vector, must get on as if alone. */
#include "held.h"
#include <sys/wait.h>
#include <unistd.h>

static struct couple theirs, ours;

static void *send_from_the_page(void *page)
{
	struct couple *couple = &theirs;
	for (int i = 0; i < 100; i++)
		pass(couple, i & 1, "warm", 5, 1);
	OK(fi_inject_write(couple->ep[1], "region", 7, couple->address[0], 0, KEY));
	pass(couple, 1, "behind it", 10, 1);
	CHECK(!strcmp((char *)window, "region"));
	pass(couple, 0, page, 8, 1);
	return NULL;
}

int main(void)
{
	open_objects(NULL, FI_VERSION(2, 1));
	CHECK(info->domain_attr->threading == FI_THREAD_SAFE);
	open_couple(&theirs);
	open_couple(&ours);
	hold(send_from_the_page);
	for (int i = 0; i < 10000; i++)
		pass(&ours, i & 1, "ours", 5, i & 2);
	/* Nor does a forked child wait for that thread, which it does not have. */
	int status;
	if (!fork())
		_exit(fi_close(&mr->fid));
	CHECK(wait(&status) > 0 && !status);
	release();
	puts("done");
}
