/* What rfabric's libfabric.so.1 offers beyond libfabric's own headers. */
#ifndef RFABRIC_H
#define RFABRIC_H

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Why this thread's last refused call was refused, or why the operation whose error entry it last
 * read has failed: the call, the field, what was rejected and what would be accepted.
 *
 * The text is empty until there is something to tell, and stays valid until this thread's next
 * refusal. Successes, and codes that only report a state such as -FI_EAGAIN, leave it as it is.
 */
const char *rfabric_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
