/* search [PROVIDER]: prints the providers that fi_getinfo answers with, or its refusal; and then whatever else the
 * search has brought into the process: other libfabrics, and signal handlers. */
#include "rig.h"
#include <signal.h>

int main(int count, char **arguments)
{
	struct fi_info *hints = fi_allocinfo();
	char line[4096], last[4096] = "";
	hints->ep_attr->type = FI_EP_RDM;
	hints->fabric_attr->prov_name = count > 1 ? strdup(arguments[1]) : NULL;
	/* The second search must say nothing new. */
	for (int round = 0; round < 2; round++)
		fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info);
	if (!info)
		printf("%s", rfabric_last_error());
	for (const struct fi_info *entry = info, *before = NULL; entry; before = entry, entry = entry->next) {
		const struct fi_fabric_attr *attr = entry->fabric_attr;
		if (!before || strcmp(before->fabric_attr->prov_name, attr->prov_name) ||
		    before->fabric_attr->prov_version != attr->prov_version)
			printf("%s%s%s", before ? " " : "", attr->prov_version == FI_VERSION(2, 6) ? "" : "upstream:", attr->prov_name);
	}
	puts("");

	for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
		if (strstr(line, "/libfabric.so.1") && strcmp(last, strchr(line, '/')))
			printf("%s", strcpy(last, strchr(line, '/')));
	struct sigaction action;
	for (int number = 1; number < 32; number++)
		if (!sigaction(number, NULL, &action) && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN)
			printf("a handler for signal %d\n", number);
}
