/* One thread is held in the middle of a send, with whatever locks that takes. Another, whose endpoints are of the same
 * domain and address vector, must get on as if alone. */
#include "couple.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static char *page;
static sem_t held, released;

static void hold(int signal)
{
	(void)signal;
	sem_post(&held);
	while (sem_wait(&released));
	mprotect(page, 1, PROT_READ);
}

static void *send_from_the_page(void *argument)
{
	struct couple *couple = argument;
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
	struct couple theirs, ours;
	pthread_t other;
	open_objects(NULL, FI_VERSION(2, 1));
	CHECK(info->domain_attr->threading == FI_THREAD_SAFE);
	open_couple(&theirs);
	open_couple(&ours);
	page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(page != MAP_FAILED && !sem_init(&held, 0, 0) && !sem_init(&released, 0, 0) && signal(SIGSEGV, hold) != SIG_ERR);
	OK(pthread_create(&other, NULL, send_from_the_page, &theirs));
	while (sem_wait(&held));
	for (int i = 0; i < 10000; i++)
		pass(&ours, i & 1, "ours", 5, i & 2);
	/* Nor does a forked child wait for that thread, which it does not have. */
	int status;
	if (!fork())
		_exit(fi_close(&mr->fid));
	CHECK(wait(&status) > 0 && !status);
	OK(sem_post(&released));
	OK(pthread_join(other, NULL));
	puts("done");
}
