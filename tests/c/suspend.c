/* rfabric_suspend and rfabric_resume, with two domains open and calls from many threads. */
#include "rig.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MODULES = 32 };

struct port { struct fi_info *info; struct fid_fabric *fabric; struct fid_domain *domain; struct fid_av *av;
	struct fid_cq *cq; struct fid_ep *ep; struct fid_mr *mr; char name[256]; fi_addr_t other; };
static struct port ports[2];
static atomic_int has_opened;

static void take(struct port *from, struct port *to, int count)
{
	struct fi_cq_tagged_entry entry;
	while (count > 0)
		for (int i = 0; i < 2; i++) {
			ssize_t got = fi_cq_read((i ? to : from)->cq, &entry, 1);
			CHECK(got == 1 || got == -FI_EAGAIN);
			count -= got == 1;
		}
}

#define RETRY(call) for (ssize_t status; (status = (call)); fi_cq_read(ports[1].cq, NULL, 0)) CHECK(status == -FI_EAGAIN)

static void *suspend(void *unused)
{
	OK(rfabric_suspend(20000));
	return unused;
}

static void *resume(void *unused)
{
	OK(rfabric_resume());
	return unused;
}

static void from_every_module(void *(*call)(void *))
{
	pthread_t threads[MODULES];
	for (int i = 0; i < MODULES; i++)
		OK(pthread_create(&threads[i], NULL, call, NULL));
	for (int i = 0; i < MODULES; i++)
		OK(pthread_join(threads[i], NULL));
}

static void *open_another(void *unused)
{
	struct fid_ep *another;
	OK(fi_endpoint(ports[0].domain, ports[0].info, &another, NULL));
	has_opened = 1;
	OK(fi_close(&another->fid));
	return unused;
}

int main(void)
{
	static char sent[300000], received[sizeof sent];
	struct fid_ep *another;
	pthread_t opener;
	OK(rfabric_resume());
	OK(rfabric_suspend(0));
	OK(rfabric_resume());
	wanted_caps = FI_MSG | FI_RMA;
	for (int i = 0; i < 2; i++) {
		open_objects(NULL, FI_VERSION(2, 1));
		enable();
		ports[i] = (struct port){ info, fabric, domain, av, cq, ep, mr, "", 0 };
		memcpy(ports[i].name, name, sizeof name);
	}
	for (int i = 0; i < 2; i++)
		CHECK(fi_av_insert(ports[i].av, ports[1 - i].name, 1, &ports[i].other, 0, NULL) == 1);

	/* Each of a component's modules suspends it: in turn, and then all at once. */
	for (uint64_t round = 1; round <= 2; round++) {
		memset(sent, (int)round, sizeof sent);
		RETRY(fi_recv(ports[1].ep, received, sizeof received, NULL, FI_ADDR_UNSPEC, NULL));
		RETRY(fi_send(ports[0].ep, sent, sizeof sent, NULL, ports[0].other, NULL));
		for (int i = 0; round == 1 && i < MODULES; i++)
			suspend(NULL);
		from_every_module(suspend);
		CHECK(fi_send(ports[0].ep, sent, 1, NULL, ports[0].other, NULL) == -FI_EAGAIN);
		round == 1 ? (void)resume(NULL) : from_every_module(resume);
		RETRY(fi_write(ports[0].ep, &round, sizeof round, NULL, ports[0].other, 0, KEY, NULL));
		take(&ports[0], &ports[1], 3);
		CHECK(!memcmp(sent, received, sizeof sent) && window[0] == round);
	}

	/* A child that lingers keeps no name from being taken again. */
	int started[2];
	OK(pipe(started));
	pid_t child = fork();
	if (!child && write(started[1], "", 1) == 1)
		pause();
	CHECK(read(started[0], &(char){ 0 }, 1) == 1);

	/* A thread that suspended, even if not the first, is refused what any other waits for. */
	from_every_module(suspend);
	OK(rfabric_suspend(-1));
	CHECK(fi_endpoint(ports[0].domain, ports[0].info, &another, NULL) == -FI_EAGAIN);
	OK(pthread_create(&opener, NULL, open_another, NULL));
	usleep(50000);
	CHECK(!has_opened);
	OK(rfabric_resume());
	OK(pthread_join(opener, NULL));

	OK(kill(child, SIGKILL));

	/* Closing resumes. */
	OK(rfabric_suspend(-1));
	for (struct port *port = ports; port < ports + 2; port++) {
		struct fid *all[] = { &port->ep->fid, &port->mr->fid, &port->cq->fid, &port->av->fid, &port->domain->fid, &port->fabric->fid };
		for (size_t i = 0; i < sizeof all / sizeof *all; i++)
			OK(fi_close(all[i]));
		fi_freeinfo(port->info);
	}
	puts("done");
}
