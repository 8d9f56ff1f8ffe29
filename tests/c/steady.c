/* Counts the allocations and system calls of steady small messages, and prints the most that a batch took.
 * Chores are due only when the kernel's clock has ticked, so batches around a tick are left out. */
#include "couple.h"
#include <glob.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static _Thread_local long allocations;
static atomic_long system_calls;
static atomic_int listener = -1;

void *malloc(size_t len) { return allocations++, __libc_malloc(len); }
void *calloc(size_t count, size_t len) { return allocations++, __libc_calloc(count, len); }
void *realloc(void *block, size_t len) { return allocations++, __libc_realloc(block, len); }

static void *count_calls(void *unused)
{
	while (listener < 0)
		sched_yield();
	for (;;) {
		struct seccomp_notif call = { 0 };
		if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		/* Some kernels have no vDSO for it. */
		system_calls += call.data.nr != SYS_clock_gettime;
		ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND,
		      &(struct seccomp_notif_resp){ .id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE });
	}
	return unused;
}

static void watch_this_thread(void)
{
	pthread_t counter;
	struct sock_filter notify = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
	OK(pthread_create(&counter, NULL, count_calls, NULL));
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
			   &(struct sock_fprog){ 1, &notify });
	CHECK(listener >= 0);
}

static long tick(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	return now.tv_nsec ^ now.tv_sec;
}

static void batch(struct couple *couple)
{
	static const char bytes[200] = "steady";
	for (int i = 0; i < 16; i++)
		pass(couple, i & 1, bytes, i & 2 ? 8 : i & 4 ? 32 : sizeof bytes, i < 8 || !(i & 2));
}

/* How many threads of this process are not asleep. */
static int awake_threads(void)
{
	glob_t threads;
	int count = 0;
	OK(glob("/proc/self/task/*/stat", 0, NULL, &threads));
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		char state;
		FILE *file = fopen(threads.gl_pathv[i], "r");
		CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
		count += state != 'S';
		fclose(file);
	}
	globfree(&threads);
	return count;
}

/* The progress thread has a part in connecting. It needs a CPU and the endpoints' locks to end that, and on a busy
 * machine it may get neither during a warm-up. */
static void let_connecting_end(void)
{
	do
		usleep(50000);
	while (awake_threads() > 1);
}

int main(int argc, char **argv)
{
	struct couple couple;
	long most_allocations = 0, most_calls = 0;
	open_objects(NULL, FI_VERSION(2, 1));
	open_couple(&couple);
	CHECK(allocations > 0);
	for (int i = 0; i < 1000; i++) {
		batch(&couple);
		if (i == 50)
			let_connecting_end();
	}
	if (argc > 1 && !strcmp(argv[1], "calls")) {
		watch_this_thread();
		CHECK(getppid() >= 0 && system_calls == 1);
	}
	for (int counted = 0; counted < 500;) {
		long began = tick();
		batch(&couple);
		long allocations_before = allocations, calls_before = system_calls;
		batch(&couple);
		if (tick() != began)
			continue;
		counted++;
		if (allocations - allocations_before > most_allocations)
			most_allocations = allocations - allocations_before;
		if (system_calls - calls_before > most_calls)
			most_calls = system_calls - calls_before;
	}
	printf("%ld allocations, %ld system calls\n", most_allocations, most_calls);
}
