/* The C library's cancellation points that the Rust code reaches. A cancellation must not unwind that code, so the
 * linker sends its calls here. build.rs reads the names from this file. */
#define _GNU_SOURCE
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

#define WRAP(name, type, parameters, arguments) \
	type __real_##name parameters; \
	__attribute__((visibility("hidden"))) type __wrap_##name parameters \
	{ \
		int state; \
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state); \
		type result = __real_##name arguments; \
		pthread_setcancelstate(state, &state); \
		return result; \
	}

WRAP(accept4, int, (int a, struct sockaddr *b, socklen_t *c, int d), (a, b, c, d))
WRAP(clock_nanosleep, int, (clockid_t a, int b, const struct timespec *c, struct timespec *d), (a, b, c, d))
WRAP(close, int, (int a), (a))
WRAP(connect, int, (int a, const struct sockaddr *b, socklen_t c), (a, b, c))
WRAP(getaddrinfo, int, (const char *a, const char *b, const struct addrinfo *c, struct addrinfo **d), (a, b, c, d))
WRAP(getifaddrs, int, (struct ifaddrs **a), (a))
WRAP(getrandom, ssize_t, (void *a, size_t b, unsigned c), (a, b, c))
WRAP(msync, int, (void *a, size_t b, int c), (a, b, c))
WRAP(nanosleep, int, (const struct timespec *a, struct timespec *b), (a, b))
WRAP(poll, int, (struct pollfd *a, nfds_t b, int c), (a, b, c))
WRAP(pthread_join, int, (pthread_t a, void **b), (a, b))
WRAP(pwrite64, ssize_t, (int a, const void *b, size_t c, off64_t d), (a, b, c, d))
WRAP(read, ssize_t, (int a, void *b, size_t c), (a, b, c))
WRAP(recv, ssize_t, (int a, void *b, size_t c, int d), (a, b, c, d))
WRAP(sigtimedwait, int, (const sigset_t *a, siginfo_t *b, const struct timespec *c), (a, b, c))
WRAP(write, ssize_t, (int a, const void *b, size_t c), (a, b, c))
WRAP(writev, ssize_t, (int a, const struct iovec *b, int c), (a, b, c))
/* Its third argument is optional, and passed as a fixed one would be. */
WRAP(open64, int, (const char *a, int b, mode_t c), (a, b, c))
