/* An auth_key in the hints, the domain or the endpoint; and what it cannot protect. */
#include "rig.h"

static struct fid_ep *open_with(const char *key, fi_addr_t *number)
{
	struct fid_ep *opened;
	char address[sizeof name];
	struct fi_info *own = fi_dupinfo(info);
	own->ep_attr->auth_key = (uint8_t *)strdup(key);
	own->ep_attr->auth_key_size = strlen(key);
	OK(fi_endpoint(domain, own, &opened, NULL));
	fi_freeinfo(own);
	OK(fi_ep_bind(opened, &av->fid, 0) || fi_ep_bind(opened, &cq->fid, FI_TRANSMIT | FI_RECV) || fi_enable(opened));
	OK(fi_getname(&opened->fid, address, &(size_t){ sizeof address }));
	CHECK(fi_av_insert(av, address, 1, number, 0, NULL) == 1);
	return opened;
}

int main(void)
{
	fi_addr_t to_friend, to_stranger;
	struct fi_cq_err_entry failure = { 0 };
	struct fid_mr *region;
	uint64_t word = 5;
	open_objects(NULL, FI_VERSION(2, 1));
	CHECK(info->ep_attr->auth_key_size == 0 && info->domain_attr->auth_key_size == 0);
	enable();

	/* The first endpoint has its key from the environment. */
	struct fid_ep *friend = open_with("open sesame", &to_friend), *stranger = open_with("open barley", &to_stranger);
	OK(fi_write(friend, &word, sizeof word, NULL, self, 0, KEY, NULL));
	CHECK(next().flags & FI_WRITE && window[0] == 5);
	OK(fi_write(stranger, &word, sizeof word, NULL, self, 8, KEY, NULL));
	CHECK(fi_cq_sread(cq, &(struct fi_cq_tagged_entry){ 0 }, 1, NULL, 20000) == -FI_EAVAIL);
	CHECK(fi_cq_readerr(cq, &failure, 0) == 1 && failure.err == FI_EACCES && window[1] == 0);
	CHECK(strstr(fi_cq_strerror(cq, failure.prov_errno, failure.err_data, NULL, 0), "does not have the same key"));
	OK(fi_close(&friend->fid) || fi_close(&stranger->fid));

	struct fi_mr_attr attr = { .mr_iov = &(struct iovec){ &word, 8 }, .iov_count = 1, .access = FI_REMOTE_READ,
		.auth_key = (uint8_t *)"mine", .auth_key_size = 4 };
	CHECK(fi_mr_regattr(domain, &attr, 0, &region) == -FI_EINVAL);
	SAYS("gives the region a key of its own");
	close_objects();

	struct fi_info *hints = fi_allocinfo();
	hints->domain_attr->auth_key_size = FI_AV_AUTH_KEY;
	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info) == -FI_ENODATA);
	SAYS("auth_key_size");
	hints->domain_attr->auth_key = (uint8_t *)strdup("mine");
	hints->domain_attr->auth_key_size = 4;
	hints->ep_attr->type = FI_EP_DGRAM;
	hints->domain_attr->mr_mode = FI_MR_ALLOCATED;
	OK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	CHECK(info->domain_attr->auth_key_size == 4 && !memcmp(info->domain_attr->auth_key, "mine", 4));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL));
	if (info->ep_attr->protocol == FI_PROTO_UDP) {
		CHECK(fi_endpoint(domain, info, &ep, NULL) == -FI_EOPNOTSUPP);
		SAYS("an auth_key cannot protect datagrams over udp");
	}
	OK(fi_close(&domain->fid) || fi_close(&fabric->fid));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	puts("done");
}
