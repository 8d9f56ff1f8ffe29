/* A libfabric that makes every demand that hardware providers make, and aborts when one is not met.
 * It requires FI_CONTEXT2, FI_ASYNC_IOV, FI_MR_LOCAL, FI_MR_ENDPOINT and FI_THREAD_DOMAIN, and has
 * the system's libfabric move the data. It has no symbol versions. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_tagged.h>

#define MODES (FI_CONTEXT2 | FI_ASYNC_IOV)
#define MR_MODES (FI_MR_LOCAL | FI_MR_ENDPOINT)
#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))
#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "strict: not %s\n", #condition), abort()))

/* Points `table` at a copy in which `edits` has been made; `real_name` keeps the original. */
#define OVERRIDE(table, name, edits)            \
    do {                                        \
        static __typeof__(real_##name) copy;    \
        copy = real_##name = *(table);          \
        edits;                                  \
        (table) = &copy;                        \
    } while (0)

static struct fi_ops_fabric real_fabric;
static struct fi_ops_domain real_domain;
static struct fi_ops_mr real_mr;
static struct fi_ops real_region;
static struct fi_ops_cq real_cq;
static struct fi_ops_msg real_msg;
static struct fi_ops_tagged real_tagged;
static struct fi_ops_rma real_rma;

/* Each object's context is its domain's count of threads inside. */
static void enter(struct fid *object)
{
    REQUIRE(atomic_fetch_add((atomic_int *)object->context, 1) == 0);
    sched_yield();
}

static ssize_t leave(struct fid *object, ssize_t status)
{
    atomic_fetch_sub((atomic_int *)object->context, 1);
    return status;
}

/* The second half of an fi_context2. The real library uses the first for claims. */
struct note {
    struct fi_context theirs;
    const struct iovec *list;
    struct iovec first;
    struct note *self;
};

static void take(struct fid_ep *ep, const struct iovec *list, void **desc, size_t count, void *context, uint64_t flags)
{
    enter(&ep->fid);
    REQUIRE(count > 1 || !(flags & FI_INJECT)); /* The tests' other injects must come as inject calls. */
    for (size_t i = 0; i < count && !(flags & FI_INJECT); i++)
        REQUIRE(desc[i] || !list[i].iov_len);
    struct note *note = context;
    *note = (struct note){note->theirs, list, list[0], note};
}

#define POST(name, type, real)                                                  \
    static ssize_t name(struct fid_ep *ep, const struct type *msg, uint64_t flags) \
    {                                                                           \
        take(ep, msg->msg_iov, msg->desc, msg->iov_count, msg->context, flags); \
        return leave(&ep->fid, real(ep, msg, flags));                           \
    }
POST(post_send, fi_msg, real_msg.sendmsg)
POST(post_recv, fi_msg, real_msg.recvmsg)
POST(post_tsend, fi_msg_tagged, real_tagged.sendmsg)
POST(post_trecv, fi_msg_tagged, real_tagged.recvmsg)
POST(post_read, fi_msg_rma, real_rma.readmsg)
POST(post_write, fi_msg_rma, real_rma.writemsg)

static ssize_t read_queue(struct fid_cq *cq, void *buffer, size_t room, fi_addr_t *sources)
{
    enter(&cq->fid);
    ssize_t count = real_cq.readfrom(cq, buffer, room, sources);
    for (struct fi_cq_tagged_entry *entry = buffer; entry - (struct fi_cq_tagged_entry *)buffer < count; entry++) {
        struct note *note = entry->op_context;
        if (note && !(entry->flags & FI_ATOMIC))
            REQUIRE(note->self == note && !memcmp(note->list, &note->first, sizeof note->first));
    }
    return leave(&cq->fid, count);
}

static ssize_t read_entries(struct fid_cq *cq, void *buffer, size_t room) { return read_queue(cq, buffer, room, NULL); }

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context)
{
    (void)context;
    int status = real_domain.cq_open(domain, attr, cq, domain->fid.context);
    if (!status)
        OVERRIDE((*cq)->ops, cq, (copy.read = read_entries, copy.readfrom = read_queue));
    return status;
}

/* Checks that our demands are in `info`, and keeps them from the real library. */
static struct fi_info *relaxed(struct fi_info *info)
{
    REQUIRE((info->mode & MODES) == MODES);
    info->mode &= ~MODES;
    info->domain_attr->mr_mode &= ~MR_MODES;
    return info;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
    (void)context;
    int status = real_domain.endpoint(domain, relaxed(info), ep, domain->fid.context);
    if (!status) {
        OVERRIDE((*ep)->msg, msg, (copy.sendmsg = post_send, copy.recvmsg = post_recv));
        OVERRIDE((*ep)->tagged, tagged, (copy.sendmsg = post_tsend, copy.recvmsg = post_trecv));
        OVERRIDE((*ep)->rma, rma, (copy.readmsg = post_read, copy.writemsg = post_write));
    }
    return status;
}

/* A region's key is inverted until it is enabled, and its context is the endpoint. */
static int bind_region(struct fid *region, struct fid *other, uint64_t flags)
{
    REQUIRE(other->fclass == FI_CLASS_EP && !flags);
    region->context = other;
    return 0;
}

static int enable_region(struct fid *region, int command, void *argument)
{
    REQUIRE(command == FI_ENABLE && !argument);
    if (!region->context)
        return -FI_EOPBADSTATE;
    ((struct fid_mr *)region)->key ^= UINT64_MAX;
    return 0;
}

static int close_region(struct fid *region)
{
    ((struct fid_mr *)region)->key ^= region->context ? 0 : UINT64_MAX;
    return real_region.close(region);
}

static int open_region(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr)
{
    int status = real_mr.regattr(domain, attr, flags, mr);
    if (!status) {
        (*mr)->key ^= UINT64_MAX;
        OVERRIDE((*mr)->fid.ops, region,
                 (copy.bind = bind_region, copy.control = enable_region, copy.close = close_region));
    }
    return status;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
    (void)context;
    int status = real_fabric.domain(fabric, relaxed(info), domain, calloc(1, sizeof(atomic_int)));
    if (!status) {
        OVERRIDE((*domain)->ops, domain, (copy.cq_open = open_queue, copy.endpoint = open_endpoint));
        OVERRIDE((*domain)->mr, mr, copy.regattr = open_region);
    }
    return status;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    int status = REAL(fi_fabric)(attr, fabric, context);
    if (!status)
        OVERRIDE((*fabric)->ops, fabric, copy.domain = open_domain);
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list)
{
    if (hints && ((hints->mode & MODES) != MODES || (hints->domain_attr->mr_mode & MR_MODES) != MR_MODES))
        return -FI_ENODATA;
    int status = REAL(fi_getinfo)(version, node, service, flags, hints, list);
    for (struct fi_info *info = status ? NULL : *list; info; info = info->next) {
        info->mode |= MODES;
        info->domain_attr->mr_mode |= MR_MODES;
        info->domain_attr->threading = FI_THREAD_DOMAIN;
    }
    return status;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
