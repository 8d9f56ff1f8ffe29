/* Preloaded into `rfabric conform`, which forks the target of each case: that side gets the other device. */
#include <pthread.h>
#include <stdlib.h>

static void in_child(void) { setenv("FI_VERBS_DEVICE_NAME", "rxe1", 1); }

__attribute__((constructor)) static void install(void) { pthread_atfork(NULL, NULL, in_child); }
