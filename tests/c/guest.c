/* The library in a process with habits of its own. The argument names one, and "done" is all that it prints. */
#include "rig.h"
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

/* An endpoint beside the rig's, or in another process. */
struct side { struct fid_ep *ep; struct fid_cq *cq; char name[256]; };

static void open_rig(void)
{
	open_objects(NULL, FI_VERSION(2, 1));
	enable();
}

static fi_addr_t insert(const char *address)
{
	fi_addr_t number;
	CHECK(fi_av_insert(av, address, 1, &number, 0, NULL) == 1);
	return number;
}

static struct side open_side(void)
{
	struct side side = { 0 };
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &side.cq, NULL));
	OK(fi_endpoint(domain, info, &side.ep, NULL));
	OK(fi_ep_bind(side.ep, &av->fid, 0));
	OK(fi_ep_bind(side.ep, &side.cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(side.ep));
	OK(fi_getname(&side.ep->fid, side.name, &(size_t){ sizeof side.name }));
	return side;
}

/* Polls both until each has had so many completions, or failures. */
static void await(struct side *other, int ours, int theirs)
{
	while (ours > 0 || theirs > 0) {
		struct fi_cq_err_entry entry = { 0 };
		ssize_t got = fi_cq_read(cq, &entry, 1);
		ours -= got == 1 || (got == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
		theirs -= fi_cq_read(other->cq, &entry, 1) == 1;
	}
}

/* Every kind of work, from discovery to closing, with a failure and a refusal. */
static void whole_life(void)
{
	static char large[2][1 << 20], text[4096];
	struct fi_info *found;
	OK(fi_getinfo(FI_VERSION(2, 1), "127.0.0.1", "7471", 0, NULL, &found));
	fi_freeinfo(found);
	/* The other transfers are only tolerated. */
	wanted_caps = FI_TAGGED;
	open_rig();
	fi_tostr_r(text, sizeof text, info, FI_TYPE_INFO);
	struct side other = open_side();
	fi_addr_t peer = insert(other.name);
	for (size_t len = 8; len <= sizeof *large; len *= 8) {
		memset(large[0], len >> 3 | len >> 12, len);
		OK(fi_tsend(ep, large[0], len, NULL, peer, 1, NULL));
		OK(fi_trecv(other.ep, large[1], len, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		await(&other, 1, 1);
		OK(memcmp(large[0], large[1], len));
	}
	OK(fi_write(ep, large[0], 8, NULL, peer, 0, KEY, NULL));
	OK(fi_read(ep, large[1], 8, NULL, peer, 0, KEY, NULL));
	OK(fi_fetch_atomic(ep, large[0], 1, NULL, large[1] + 8, NULL, peer, 0, KEY, FI_UINT64, FI_SUM, NULL));
	OK(fi_write(ep, large[0], 8, NULL, peer, 0, KEY + 1, NULL));
	await(&other, 4, 0);
	SAYS("key");
	CHECK(fi_cq_sread(cq, text, 1, NULL, 1) == -FI_EAGAIN);
	CHECK(fi_inject(ep, large[0], sizeof *large, peer) == -FI_EMSGSIZE);
	OK(fi_close(&other.ep->fid));
	OK(fi_close(&other.cq->fid));
	close_objects();
}

/* Argobots gives a thread 16 KiB, of which the program needs some. */
static void small_stack(void)
{
	enum { LEN = 1 << 18, PAINT = 0x5a, MOST = 12 << 10 };
	static unsigned char stack[LEN];
	static ucontext_t outer, inner;
	memset(stack, PAINT, LEN);
	OK(getcontext(&inner));
	inner.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = LEN };
	inner.uc_link = &outer;
	makecontext(&inner, whole_life, 0);
	OK(swapcontext(&outer, &inner));
	size_t used = LEN;
	while (stack[LEN - used] == PAINT)
		used--;
	if (used > MOST)
		printf("%zu bytes of stack\n", used);
}

static struct fid_cntr *counter;
static struct fid_eq *eq;
static struct fid_wait *set;
static atomic_int cleaned_up;

static void note(void *unused) { cleaned_up += !unused; }

static void *block(void *which)
{
	char entry[64];
	uint32_t event;
	pthread_cleanup_push(note, NULL);
	switch ((intptr_t)which) {
	case 0: case 1: fi_cq_sread(cq, entry, 1, NULL, -1); break;
	case 2: fi_cntr_wait(counter, 1, -1); break;
	case 3: fi_eq_sread(eq, &event, entry, sizeof entry, -1, 0); break;
	case 4: fi_wait(set, -1); break;
	}
	pthread_cleanup_pop(0);
	return NULL;
}

static void cancellation(void)
{
	pthread_t threads[5];
	void *result;
	open_rig();
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &counter, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_wait_open(fabric, &(struct fi_wait_attr){ .wait_obj = FI_WAIT_UNSPEC }, &set));
	for (intptr_t i = 0; i < 5; i++)
		OK(pthread_create(&threads[i], NULL, block, (void *)i));
	/* None of them takes the end of a slice for its timeout. */
	usleep(700 * 1000);
	for (int i = 0; i < 5; i++) {
		OK(pthread_cancel(threads[i]));
		OK(pthread_join(threads[i], &result));
		CHECK(result == PTHREAD_CANCELED && cleaned_up == i + 1);
	}
	OK(fi_recv(ep, window, 8, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_inject(ep, "on", 2, self));
	CHECK(next().len == 2);
	OK(fi_close(&counter->fid) | fi_close(&eq->fid) | fi_close(&set->fid));
	close_objects();
}

static void *work_while_cancelled(void *nothing)
{
	OK(pthread_cancel(pthread_self()));
	open_rig();
	struct side other = open_side();
	OK(fi_send(ep, "x", 1, NULL, insert(other.name), NULL));
	OK(fi_recv(other.ep, window, 8, NULL, FI_ADDR_UNSPEC, NULL));
	await(&other, 1, 1);
	OK(fi_close(&other.ep->fid) | fi_close(&other.cq->fid));
	close_objects();
	cleaned_up++;
	pthread_testcancel();
	return nothing;
}

/* A call that does not block is no cancellation point, whatever it needs from the system. */
static void pending_cancellation(void)
{
	pthread_t thread;
	void *result;
	OK(pthread_create(&thread, NULL, work_while_cancelled, NULL));
	OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED && cleaned_up == 1);
}

static atomic_int is_over;

static void *churn(void *nothing)
{
	while (!is_over) {
		struct fi_info *found;
		OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, info, &found));
		fi_freeinfo(found);
		struct side side = open_side();
		OK(fi_close(&side.ep->fid) | fi_close(&side.cq->fid));
	}
	return nothing;
}

static void join(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void forks(void)
{
	pthread_t threads[3];
	open_rig();
	for (int i = 0; i < 3; i++)
		OK(pthread_create(&threads[i], NULL, churn, NULL));
	for (int i = 0; i < 100; i++) {
		pid_t child = fork();
		if (!child) {
			alarm(60);
			open_rig();
			close_objects();
			exit(0);
		}
		join(child);
	}
	is_over = 1;
	for (int i = 0; i < 3; i++)
		OK(pthread_join(threads[i], NULL));
	close_objects();
}

/* The server answers a message, which takes the kernel's copy between processes, with its last byte. */
static char request[1 << 20];

static void serve(fi_addr_t client)
{
	OK(fi_recv(ep, request, sizeof request, NULL, FI_ADDR_UNSPEC, NULL));
	CHECK(next().len == sizeof request);
	memset(request, request[sizeof request - 1], sizeof request);
	OK(fi_send(ep, request, sizeof request, NULL, client, NULL));
	next();
}

static void ask(fi_addr_t server, char byte)
{
	static char answer[sizeof request];
	request[sizeof request - 1] = byte;
	OK(fi_recv(ep, answer, sizeof answer, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_send(ep, request, sizeof request, NULL, server, NULL));
	next(), next();
	CHECK(answer[0] == byte && answer[sizeof answer - 1] == byte);
}

enum { BY_DAEMON, BY_EXIT, TWICE, PARENT_WAITS, AFTER_HELPER, WAYS };

static void detach(int way)
{
	pid_t child;
	if (way == AFTER_HELPER) {
		if (!(child = fork()))
			_exit(0);
		join(child);
	}
	if (way == BY_DAEMON || way == AFTER_HELPER) {
		OK(daemon(0, 1));
	} else if ((child = fork())) {
		if (way == PARENT_WAITS)
			join(child);
		exit(0);
	} else if (way != BY_EXIT && setsid() > 0 && way == TWICE && fork()) {
		_exit(0);
	}
}

static void daemons(void)
{
	for (int way = 0; way < WAYS; way++) for (int has_met = 0; has_met < 2; has_met++) {
		int line[2];
		char theirs[sizeof name];
		OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
		pid_t server = fork();
		OK(close(line[!server]));
		open_rig();
		CHECK(write(line[!!server], name, sizeof name) > 0 && read(line[!!server], theirs, sizeof theirs) > 0);
		fi_addr_t peer = insert(theirs);
		if (has_met)
			server ? ask(peer, 1) : serve(peer);
		if (!server) {
			detach(way);
			CHECK(write(line[0], "", 1) == 1);
			/* The client calls while nobody serves. */
			usleep(way == PARENT_WAITS ? 0 : 200 * 1000);
			serve(peer);
			/* Its exit waits for what it has sent. */
			OK(fi_inject(ep, "bye", 3, peer));
			exit(0);
		}
		CHECK(read(line[1], theirs, 1) == 1);
		ask(peer, 2);
		OK(fi_recv(ep, theirs, 8, NULL, FI_ADDR_UNSPEC, NULL));
		CHECK(next().len == 3);
		join(server);
		CHECK(read(line[1], theirs, 1) == 0);
		OK(close(line[1]));
		close_objects();
	}
}

/* A parent that ends right after a fork is dead to its peers, although a child or a grandchild lives on. */
static void orphans(void)
{
	for (int way = 0; way < 4; way++) {
		int line[2];
		char theirs[sizeof name];
		OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
		pid_t server = fork();
		OK(close(line[!server]));
		open_rig();
		CHECK(write(line[!!server], name, sizeof name) > 0 && read(line[!!server], theirs, sizeof theirs) > 0);
		fi_addr_t peer = insert(theirs);
		server ? ask(peer, 1) : serve(peer);
		if (!server) {
			CHECK(read(line[0], theirs, 1) == 1);
			if (fork())
				way & 1 ? exit(0) : _exit(0);
			if (way & 2 && fork())
				_exit(0);
			_exit(read(line[0], theirs, 1));
		}
		CHECK(write(line[1], "", 1) == 1);
		join(server);
		struct fi_cq_err_entry entry = { 0 };
		OK(fi_read(ep, request, 8, NULL, peer, 0, KEY, NULL));
		CHECK(fi_cq_sread(cq, &entry, 1, NULL, 20000) == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
		CHECK(entry.err == FI_ECONNREFUSED || entry.err == FI_ECONNRESET || entry.err == FI_ENOTCONN);
		CHECK(recv(line[1], theirs, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN);
		OK(close(line[1]));
		close_objects();
	}
}

static int is_offered(in_addr_t host)
{
	struct fi_info *found;
	int count = 0;
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, NULL, &found));
	for (struct fi_info *it = found; it; it = it->next)
		count += it->addr_format == FI_SOCKADDR_IN && ((struct sockaddr_in *)it->src_addr)->sin_addr.s_addr == host;
	fi_freeinfo(found);
	return count > 0;
}

static void changing_interfaces(void)
{
	in_addr_t host = htonl(10 << 24 | 1);
	CHECK(!is_offered(host) && !system("ip address add 10.0.0.1/24 dev lo"));
	CHECK(is_offered(host) && !system("ip address del 10.0.0.1/24 dev lo"));
	CHECK(!is_offered(host));
}

/* A child that polls what it has inherited takes nothing from a parent that has peers and goes on. */
static void meddling_child(void)
{
	open_rig();
	struct side other = open_side();
	fi_addr_t peer = insert(other.name);
	for (int round = 0; round < 2; round++) {
		OK(fi_send(ep, "x", 1, NULL, peer, NULL));
		OK(fi_recv(other.ep, window, 8, NULL, FI_ADDR_UNSPEC, NULL));
		await(&other, 1, 1);
		pid_t child = fork();
		if (!child) {
			CHECK(fi_inject(ep, "y", 1, peer) == -FI_EOPBADSTATE);
			SAYS("after a fork");
			_exit(0);
		}
		join(child);
	}
	OK(fi_close(&other.ep->fid) | fi_close(&other.cq->fid));
	close_objects();
}

/* Stray bytes, about which the library prints a line. */
static void be_pestered(void)
{
	char entry[64];
	int stranger = socket(AF_INET, SOCK_STREAM, 0);
	OK(connect(stranger, (struct sockaddr *)name, sizeof(struct sockaddr_in)));
	CHECK(write(stranger, "GET / HTTP/1.1\r\nHost: somewhere\r\n\r\n", 35) == 35);
	while (recv(stranger, entry, sizeof entry, MSG_DONTWAIT) < 0 && errno == EAGAIN)
		fi_cq_read(cq, entry, 1);
	OK(close(stranger));
}

static void broken_pipe(void)
{
	int ends[2];
	OK(pipe(ends));
	CHECK(dup2(ends[1], 2) == 2 && !close(ends[0]));
	open_rig();
	be_pestered();
	CHECK(fi_inject(ep, request, sizeof request, self) == -FI_EMSGSIZE);
	close_objects();
}

/* The library takes none of their numbers, which the program may print to or open again. */
static void closed_streams(void)
{
	int out = dup(1);
	OK(close(0) | close(1) | close(2));
	open_rig();
	struct side other = open_side();
	OK(fi_send(ep, "x", 1, NULL, insert(other.name), NULL));
	OK(fi_recv(other.ep, window, 8, NULL, FI_ADDR_UNSPEC, NULL));
	await(&other, 1, 1);
	CHECK(fi_inject(ep, request, sizeof request, self) == -FI_EMSGSIZE);
	for (int number = 0; number < 3; number++)
		CHECK(fcntl(number, F_GETFD) < 0);
	CHECK(dup2(out, 1) == 1);
}

static pthread_mutex_t own_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int has_forked;

static void take_own_lock(void) { pthread_mutex_lock(&own_lock); }
static void give_own_lock(void) { pthread_mutex_unlock(&own_lock); }

/* As in a program that loads the library later, its handler runs after the library's. */
static void register_own_handlers(void) { pthread_atfork(take_own_lock, give_own_lock, give_own_lock); }
__attribute__((section(".preinit_array"), used)) static void (*const early)(void) = register_own_handlers;

static void *poll_under_own_lock(void *unused)
{
	for (struct fi_cq_tagged_entry entry; !has_forked; usleep(100)) {
		take_own_lock();
		usleep(2000);
		CHECK(fi_cq_read(cq, &entry, 1) == -FI_EAGAIN);
		give_own_lock();
	}
	return unused;
}

static void own_fork_handlers(void)
{
	pthread_t thread;
	open_rig();
	OK(pthread_create(&thread, NULL, poll_under_own_lock, NULL));
	for (int i = 0; i < 4; i++) {
		usleep(5000);
		pid_t child = fork();
		if (!child)
			_exit(fi_close(&ep->fid));
		join(child);
	}
	has_forked = 1;
	OK(pthread_join(thread, NULL));
	OK(fi_recv(ep, window, 8, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_inject(ep, "own", 3, self));
	CHECK(next().len == 3);
}

/* A region that a daemon closes before its first transfer is closed for its peers. */
static void daemon_closes_region(void)
{
	struct fi_cq_err_entry entry = { 0 };
	uint64_t word = 1;
	open_rig();
	OK(fi_write(ep, &word, 8, NULL, self, 0, KEY, NULL));
	next();
	detach(PARENT_WAITS);
	OK(fi_close(&mr->fid));
	OK(fi_write(ep, &word, 8, NULL, self, 0, KEY, NULL));
	CHECK(fi_cq_sread(cq, &entry, 1, NULL, 20000) == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
	CHECK(entry.err == FI_EKEYREJECTED);
}

int main(int argc, char **argv)
{
#define HABIT(function) if (argc == 2 && !strcmp(argv[1], #function)) function(); else
	HABIT(whole_life) HABIT(small_stack) HABIT(cancellation) HABIT(pending_cancellation) HABIT(forks) HABIT(daemons)
	HABIT(meddling_child) HABIT(broken_pipe) HABIT(closed_streams) HABIT(own_fork_handlers) HABIT(daemon_closes_region)
	HABIT(orphans) HABIT(changing_interfaces)

	return 2;
	puts("done");
}
