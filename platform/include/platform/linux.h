/* What Linux has gained since 4.18, the oldest release that tstage runs on. The headers of an old C
 * library lack these numbers, which are the same on x86-64 and aarch64.
 *
 * An old kernel, a sandbox or a seccomp filter may refuse any of them, so every caller has another
 * way to do the job. docs/deploy.md says what is weaker then. */
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424 /* 5.1 */
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* 5.3 */
#endif
#define WAIT_BY_PIDFD ((idtype_t)3) /* P_PIDFD, 5.4 */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* 5.14 */
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* 6.1 */
#endif
