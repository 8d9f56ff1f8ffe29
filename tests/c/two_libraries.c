/* Uses rfabric's tcp and another libfabric's at once. */
#include "rig.h"
#include <dlfcn.h>
#include <rdma/fi_ext.h>
#include <sys/mman.h>

struct side {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t self;
};

static int is_rfabrics(const void *function)
{
	Dl_info ours, its;
	CHECK(dladdr(rfabric_last_error, &ours) && dladdr(function, &its));
	return ours.dli_fbase == its.dli_fbase;
}

static struct fi_info *find(const char *provider, enum fi_ep_type type, uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo(), *found;
	hints->fabric_attr->prov_name = strdup(provider);
	hints->ep_attr->type = type;
	hints->addr_format = FI_SOCKADDR_IN;
	hints->caps = caps;
	OK(fi_getinfo(FI_VERSION(2, 1), "127.0.0.1", NULL, FI_SOURCE, hints, &found));
	fi_freeinfo(hints);
	return found;
}

static void open_side(struct side *side, const char *provider)
{
	side->info = find(provider, FI_EP_RDM, FI_TAGGED);
	OK(fi_fabric2(side->info, &side->fabric, 0, NULL));
	OK(fi_domain(side->fabric, side->info, &side->domain, NULL));
	OK(fi_av_open(side->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &side->av, NULL));
	OK(fi_cq_open(side->domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &side->cq, NULL));
	OK(fi_endpoint(side->domain, side->info, &side->ep, NULL));
	OK(fi_ep_bind(side->ep, &side->av->fid, 0));
	OK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(side->ep));
	OK(fi_getname(&side->ep->fid, name, &(size_t){ sizeof name }));
	CHECK(fi_av_insert(side->av, name, 1, &side->self, 0, NULL) == 1);
}

static void close_side(struct side *side)
{
	struct fid *objects[] = { &side->ep->fid, &side->cq->fid, &side->av->fid, &side->domain->fid, &side->fabric->fid };
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		OK(fi_close(objects[i]));
	fi_freeinfo(side->info);
}

static void pass(struct side *side)
{
	struct fi_cq_tagged_entry entry;
	char arrived[6] = "";
	OK(fi_trecv(side->ep, arrived, sizeof arrived, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	while (fi_tsend(side->ep, "hello", sizeof arrived, NULL, side->self, 1, NULL) == -FI_EAGAIN)
		fi_cq_read(side->cq, NULL, 0);
	for (int completions = 0; completions < 2;) {
		ssize_t count = fi_cq_read(side->cq, &entry, 1);
		CHECK(count == 1 || count == -FI_EAGAIN);
		completions += count == 1;
	}
	CHECK(!strcmp(arrived, "hello"));
}

/* Hints that are a copy of an answer, or that refer to an open domain, go to the library that those came from. */
static void ask_again(struct side *side)
{
	struct fi_info *hints[] = { fi_dupinfo(side->info), fi_allocinfo() }, *found;
	hints[1]->fabric_attr->prov_name = strdup("tcp");
	hints[1]->domain_attr->domain = side->domain;
	for (int i = 0; i < 2; i++) {
		OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints[i], &found));
		CHECK(found->fabric_attr->prov_version == side->info->fabric_attr->prov_version);
		fi_freeinfo(found);
		fi_freeinfo(hints[i]);
	}
}

/* Upstream's answers point to the objects that are open, and are good hints after those have closed. */
static void ask_with_closed_objects(void)
{
	struct fi_info *hints = find("upstream:tcp", FI_EP_RDM, FI_TAGGED), *found;
	void *gone = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	hints->fabric_attr->fabric = gone;
	hints->domain_attr->domain = gone;
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &found));
	CHECK(found->fabric_attr->prov_version == hints->fabric_attr->prov_version);
	fi_freeinfo(found);
	fi_freeinfo(hints);
}

/* The sanitizer sees whether an entry has all of the headers' fields, which 1.17 knows nothing of, and zeros where
 * a library that is newer than rfabric reads its further ones. */
static void check_width(const struct fi_info *entry)
{
	enum { KNOWN_SIZE = 232, FURTHER = 64 };
	CHECK(entry->domain_attr->max_group_id < 1000);
	for (int i = 0; i < FURTHER; i++)
		CHECK(!((const char *)entry->domain_attr)[KNOWN_SIZE + i]);
}

static void connection_request(void)
{
	struct fi_info *server = find("upstream:tcp", FI_EP_MSG, FI_MSG);
	struct fid_pep *listener;
	struct fid_eq *events;
	OK(fi_fabric(server->fabric_attr, &fabric, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &events, NULL));
	OK(fi_passive_ep(fabric, server, &listener, NULL));
	OK(fi_pep_bind(listener, &events->fid, 0));
	OK(fi_listen(listener));
	OK(fi_getname(&listener->fid, name, &(size_t){ sizeof name }));
	OK(fi_domain(fabric, server, &domain, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_MSG }, &cq, NULL));
	OK(fi_endpoint(domain, server, &ep, NULL));
	OK(fi_ep_bind(ep, &events->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_connect(ep, name, NULL, 0));

	struct fi_eq_cm_entry request;
	uint32_t event;
	CHECK(fi_eq_sread(events, &event, &request, sizeof request, 20000, 0) > 0 && event == FI_CONNREQ);
	check_width(request.info);
	struct fi_info *copy = fi_dupinfo(request.info);
	check_width(copy);
	OK(fi_reject(listener, copy->handle, NULL, 0));
	fi_freeinfo(copy);
	fi_freeinfo(request.info);
	struct fid *objects[] = { &ep->fid, &cq->fid, &listener->fid, &domain->fid, &events->fid, &fabric->fid };
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		OK(fi_close(objects[i]));
	fi_freeinfo(server);
}

/* A fabric that was opened twice stands in the way of a suspension until it has been closed twice. */
static void shared_fabric(void)
{
	struct fi_info *found = find("one_fabric", FI_EP_MSG, FI_MSG);
	struct fid_fabric *again;
	OK(fi_fabric(found->fabric_attr, &fabric, NULL));
	OK(fi_fabric(found->fabric_attr, &again, NULL));
	CHECK(again == fabric);
	OK(fi_close(&again->fid));
	CHECK(rfabric_suspend(1000) == -FI_EOPNOTSUPP);
	SAYS("one_fabric");
	OK(fi_close(&fabric->fid));
	OK(rfabric_suspend(1000));
	OK(rfabric_resume());
	fi_freeinfo(found);
}

static int their_lines;

static int wants_line(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem, uint64_t flags)
{
	return (void)provider, (void)subsystem, (void)flags, level <= FI_LOG_INFO;
}

static void take_line(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem,
		      const char *function, int line, const char *text)
{
	(void)provider, (void)level, (void)subsystem, (void)line, (void)text;
	their_lines += !!strcmp(function, "rfabric");
}

static void imported_log(void)
{
	struct fid_logging log = { .ops = &(struct fi_ops_log){ sizeof(struct fi_ops_log), .enabled = wants_line, .log = take_line } };
	OK(fi_import_log(FI_VERSION(2, 1), 0, &log));
	fi_freeinfo(find("upstream:tcp", FI_EP_RDM, FI_TAGGED));
	CHECK(their_lines > 0);
	OK(fi_close(&log.fid));
	their_lines = 0;
	fi_freeinfo(find("upstream:tcp", FI_EP_RDM, FI_TAGGED));
	CHECK(their_lines == 0);
}

static int lists_setting(const char *variable)
{
	struct fi_param *all;
	int count, found = 0;
	OK(fi_getparams(&all, &count));
	for (int i = 0; i < count; i++)
		found += !strcmp(all[i].name, variable);
	fi_freeparams(all);
	return found;
}

int main(void)
{
	struct side ours, theirs;
	struct fid *cache;
	CHECK(!lists_setting("FI_UNIVERSE_SIZE"));
	CHECK(fi_open(FI_VERSION(2, 1), "mr_cache", NULL, 0, 0, &cache, NULL) == -FI_ENOSYS);
	imported_log();
	CHECK(lists_setting("FI_UNIVERSE_SIZE") == 1 && lists_setting("FI_PROVIDER") == 1 && lists_setting("FI_RFABRIC_KEY"));
	OK(fi_open(FI_VERSION(2, 1), "mr_cache", NULL, 0, 0, &cache, NULL));
	OK(fi_close(cache));

	open_side(&theirs, " Upstream:tcp");
	open_side(&ours, "tcp");
	CHECK(is_rfabrics(ours.ep->tagged->send) && !is_rfabrics(theirs.ep->tagged->send) && !is_rfabrics(theirs.cq->ops->read));
	check_width(theirs.info);
	pass(&theirs);
	pass(&ours);
	ask_again(&theirs);
	ask_again(&ours);

	OK(fi_endpoint(ours.domain, ours.info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &theirs.cq->fid, FI_TRANSMIT) == -FI_EINVAL);
	SAYS("is not rfabric's");
	OK(fi_close(&ep->fid));

	CHECK(rfabric_suspend(1000) == -FI_EOPNOTSUPP);
	SAYS(theirs.info->fabric_attr->prov_name);
	SAYS("is passed through to libfabric");
	CHECK(fi_close(&theirs.fabric->fid) == -FI_EBUSY && rfabric_suspend(1000) == -FI_EOPNOTSUPP);
	pass(&theirs);
	pass(&ours);
	close_side(&theirs);
	OK(rfabric_suspend(1000));
	OK(rfabric_resume());
	pass(&ours);
	close_side(&ours);

	ask_with_closed_objects();
	shared_fabric();
	connection_request();
	puts("done");
}
