/* What NIXL's LIBFABRIC back-end links with from CUDA, as on a host that has no device. */
enum { NO_DEVICE = 100 };

int cuCtxSetCurrent(void) { return NO_DEVICE; }
int cuDeviceGetPCIBusId(void) { return NO_DEVICE; }
int cuPointerGetAttributes(void) { return NO_DEVICE; }
int cudaSetDevice(void) { return NO_DEVICE; }
const char *cudaGetErrorString(void) { return "no device"; }
