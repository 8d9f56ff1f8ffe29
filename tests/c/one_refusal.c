/* The mistake that the README shows, made on whichever libfabric is loaded. */
#include "rig.h"

int main(void)
{
	open_objects("tcp", FI_VERSION(2, 1));
	int status = fi_ep_bind(ep, &cq->fid, FI_RECV | FI_MULTI_RECV);
	printf("%s\n", fi_strerror(-status));
	close_objects();
}
