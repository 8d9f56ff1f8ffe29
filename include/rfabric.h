/* What rfabric's libfabric.so.1 offers beyond libfabric's own headers. */
#ifndef RFABRIC_H
#define RFABRIC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Why this thread's last refused call was refused, or why the operation whose error entry it last
 * read has failed: the call, the field, what was rejected and what would be accepted.
 *
 * The text is empty until there is something to tell, and stays valid until this thread's next
 * refusal. Successes, and codes that only report a state such as -FI_EAGAIN, leave it as it is.
 */
const char *rfabric_last_error(void);

/* What the process's registration cache has done so far. Later versions may add fields at the end. */
struct rfabric_cache_statistics {
	uint64_t hits;
	uint64_t misses;
	uint64_t evictions;     /* idle registrations given up for room */
	uint64_t invalidations; /* registrations dropped because their pages changed */
	uint64_t registrations; /* those that exist now, cached or not */
	uint64_t pinned_bytes;  /* their bytes */
};

/* `size` is sizeof *statistics. Returns 0, or -FI_EINVAL for a null pointer. */
int rfabric_cache_statistics(struct rfabric_cache_statistics *statistics, size_t size);

/*
 * Settles the traffic with every peer and gives up all that a checkpointer cannot save, in the whole
 * process. Until rfabric_resume, transfers give -FI_EAGAIN and nothing completes. Both calls may come
 * from any thread, but not from a signal handler, and do nothing when there is nothing to do.
 *
 * A negative timeout waits without limit. Returns 0, or a negative error such as -FI_ETIMEDOUT: the
 * process then carries on, and rfabric_last_error names what was in the way.
 */
int rfabric_suspend(int timeout_ms);

/* Returns 0, or a negative error if something cannot be rebuilt yet. It can then be called again. */
int rfabric_resume(void);

#ifdef __cplusplus
}
#endif

#endif
