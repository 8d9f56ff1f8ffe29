/* Holds a thread wherever it first reads a page, with whatever locks it has by then. */
#include "couple.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>

static char *held_page;
static sem_t held, released;
static pthread_t held_thread;

static void on_fault(int signal)
{
	(void)signal;
	sem_post(&held);
	while (sem_wait(&released));
	mprotect(held_page, 1, PROT_READ);
}

/* Returns once a thread that runs `work` on the page is held. */
static inline void hold(void *(*work)(void *))
{
	held_page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(held_page != MAP_FAILED && !sem_init(&held, 0, 0) && !sem_init(&released, 0, 0));
	CHECK(signal(SIGSEGV, on_fault) != SIG_ERR);
	OK(pthread_create(&held_thread, NULL, work, held_page));
	while (sem_wait(&held));
}

static inline void release(void)
{
	OK(sem_post(&released));
	OK(pthread_join(held_thread, NULL));
}
